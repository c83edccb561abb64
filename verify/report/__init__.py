"""Verdicts and weights, for people to look at."""
