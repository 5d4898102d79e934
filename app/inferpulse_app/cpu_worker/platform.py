"""vLLM's CPU platform less its overrides, so that the engine keeps a GPU's defaults."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.platforms.cpu import CpuPlatform

_UNSUPPORTED_PARAMETERS = ("logprobs", "prompt_logprobs")


class PortablePlatform(CpuPlatform):  # type: ignore[misc]
    is_inferpulse_fallback = True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        if parallel.worker_cls != "auto":
            return
        wanted = {
            "tensor or pipeline parallelism": parallel.world_size > 1,
            "LoRA": vllm_config.lora_config is not None,
            "speculative decoding": vllm_config.speculative_config is not None,
            "KV connectors": vllm_config.kv_transfer_config is not None,
            "pooling models": getattr(vllm_config.model_config, "runner_type", "") == "pooling",
        }
        if unsupported := [feature for feature, is_wanted in wanted.items() if is_wanted]:
            raise ValueError(f"The portable CPU worker does not support {unsupported[0]}.")
        parallel.worker_cls = f"{__package__}.model_worker.ModelWorker"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        for name in _UNSUPPORTED_PARAMETERS:
            if getattr(params, name, None) is not None:
                message = f"The portable CPU worker does not support {name}."
                raise VLLMValidationError(message, parameter=name)

    @classmethod
    def import_kernels(cls) -> None:
        """This platform has no custom kernels."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False
