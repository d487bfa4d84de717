"""The fitted objects that users hold."""
