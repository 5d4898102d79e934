"""What happens to each request: its state machine, its timeline and its explanation."""
