"""The typed public functions: frames in, frames out."""
