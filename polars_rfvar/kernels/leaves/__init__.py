"""What leaves hold, and what is read from them."""
