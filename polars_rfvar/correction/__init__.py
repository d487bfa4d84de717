"""The corrected estimate: a committee of boosted members, each of which misses one fold."""
