"""Survival: the time to an event, with censoring, competing causes and delayed entry."""
