"""Makes a server's worker processes act as one node, with no coordinator process."""
