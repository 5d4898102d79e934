"""Plumbing that both the server and the companion use."""
