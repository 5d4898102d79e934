"""Measurements, each set beside its reference in the same run. See docs/benchmarks.md."""
