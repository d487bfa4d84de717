"""From values to codes, and from codes to leaves."""
