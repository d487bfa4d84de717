"""Formulas that know nothing of trees."""
