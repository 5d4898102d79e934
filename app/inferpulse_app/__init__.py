"""What runs: the `inferpulse` command, and a CPU worker for vLLM. Not a public API."""
