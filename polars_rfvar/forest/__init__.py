"""The forest: its settings, samples and trees, how it is grown, read and stored."""
