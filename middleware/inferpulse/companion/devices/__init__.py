"""The hardware: GPU readings and health, host memory, and what an OOM looks like."""
