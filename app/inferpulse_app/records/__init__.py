"""What nodes answer and files hold: its shapes, and finding things in it."""
