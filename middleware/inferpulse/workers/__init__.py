"""Makes one node of a server's worker processes, with no process in the middle."""
