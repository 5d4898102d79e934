"""What is kept of the engine's steps."""
