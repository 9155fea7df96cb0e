"""Chooses, estimates and trains a model for a domain that has not been seen."""

RANKINGS = ("balanced", "accuracy", "auc")
