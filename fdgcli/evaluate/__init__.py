"""Scores, analyses and uses of a trained run."""
