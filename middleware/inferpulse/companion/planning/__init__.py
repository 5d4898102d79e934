"""What a node does for planning: it records its run, and judges its own speed and load."""
