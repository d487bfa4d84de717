"""From frames to arrays: column kinds, category levels, thresholds and targets."""
