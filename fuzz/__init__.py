"""Coverage-guided fuzzing of our own parsers. Run `python -m fuzz --help`."""
