"""One row for each request, and the node's own events, in SQLite files in the state folder."""
