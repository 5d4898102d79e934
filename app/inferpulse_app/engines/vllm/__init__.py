"""`inferpulse serve` and `inferpulse doctor` for vLLM."""

from inferpulse_app.engines.vllm.doctor import check_installation, try_hooks
from inferpulse_app.engines.vllm.launch import launch

__all__ = ["PACKAGE", "check_installation", "launch", "try_hooks"]

PACKAGE = "vllm"
