"""From samples of rows to splits."""
