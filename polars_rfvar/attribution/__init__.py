"""Which features matter: permutation and impurity measures, and their intervals."""
