"""The log of the engine's steps, and what follows from it: delays, GPU time and energy."""
