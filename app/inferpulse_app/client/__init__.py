"""The commands' way to a running node: its address, its token and its routes."""
