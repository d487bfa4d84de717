"""The work behind the verbs, in shapes that any engine can run."""
