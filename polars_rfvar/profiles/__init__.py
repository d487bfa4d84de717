"""How unusual a row is, from a small profile of the training rows."""
