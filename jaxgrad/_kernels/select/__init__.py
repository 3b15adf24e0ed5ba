"""Exact selection of the largest magnitudes."""
