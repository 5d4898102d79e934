"""One small reader for each API."""
