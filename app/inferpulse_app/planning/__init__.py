"""Replays recorded traffic on the simulated node, to say what more or other would do."""
