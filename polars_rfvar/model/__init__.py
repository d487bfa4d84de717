"""What a fitted forest is made of, how its trees are grown, and how they are read."""
