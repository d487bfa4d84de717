"""From tree predictions to variances and intervals, and the one refitting driver."""
