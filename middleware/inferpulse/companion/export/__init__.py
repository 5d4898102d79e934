"""Getting events and metrics out of the process."""
