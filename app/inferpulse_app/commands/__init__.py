"""One module for each command. They import what they need late, so `--help` is quick."""
