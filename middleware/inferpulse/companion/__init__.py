"""Turns facts into timelines, events, usage, history and exports, for the whole node."""
