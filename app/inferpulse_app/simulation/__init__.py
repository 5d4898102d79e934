"""A node with no server and no GPU: the real admission code before a model of an engine."""
