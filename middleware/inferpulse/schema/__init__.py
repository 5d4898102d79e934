"""What the server, the companion and the commands agree on: facts, events and records."""
