"""Messages to whoever is on call: when one is due, and how it gets there."""
