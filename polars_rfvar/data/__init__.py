"""From frames to arrays: column kinds, category levels and thresholds."""
