"""Whether this node can take work, how much, and how it stops."""
