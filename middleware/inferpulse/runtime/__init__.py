"""Builds the parts once, and hands each what it needs."""

from inferpulse.runtime.process import Runtime
from inferpulse.runtime.single_worker import NodeParts

__all__ = ["NodeParts", "Runtime"]
