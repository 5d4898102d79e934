"""The metrics and their values, in a form that every exporter can write."""
