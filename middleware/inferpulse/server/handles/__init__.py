"""The handle that a handler gets, and how it works in another process of the same node."""
