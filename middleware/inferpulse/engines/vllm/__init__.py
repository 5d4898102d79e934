"""Hooks in vLLM's API server, engine core and workers. vLLM itself is imported late."""
