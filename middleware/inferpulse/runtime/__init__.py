"""Builds the parts once, and hands each what it needs."""

from inferpulse.runtime.process import Runtime

__all__ = ["Runtime"]
