"""The event bus and its readers."""
