"""From a frame to a model: its rows, and then its stages."""
