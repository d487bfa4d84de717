"""A model as an Arrow table and as a file, in this format version and the earlier ones."""
