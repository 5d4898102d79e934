"""The server's state of each open request, and the rules that decide its outcome."""
