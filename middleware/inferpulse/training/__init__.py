"""Telemetry for training jobs, on the same pipeline and GPU monitor as a server's."""

from inferpulse.training.job import Checkpoint, Job

__all__ = ["Checkpoint", "Job"]
