"""Aggregated statistics of engine steps."""
