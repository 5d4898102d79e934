"""Hooks on what comes before the engine: templating, tokenizing and vLLM's own admission."""

import traceback
from collections.abc import Callable
from typing import Any

from inferpulse import current_request
from inferpulse.engines import Engine
from inferpulse.engines.patching import Patcher

_LENGTH_PARAMETERS = ("input_tokens", "input_text")
_OVERLOADS = ("QueueOverflowError", "MaxQueuedTokensError")


def hook_prompts(engine: Engine, llm: Any, patcher: Patcher, enabled: Callable[[], bool]) -> None:
    def started(*_: Any, **__: Any) -> None:
        if enabled():
            current_request().tokenization_started()

    def completed(rendered: Any, *_: Any, **__: Any) -> None:
        if enabled():
            prompts = rendered[1] if isinstance(rendered, tuple) else rendered
            _report_rendered(prompts, llm.model_config.max_model_len)

    def failed(error: Exception, *_: Any, **__: Any) -> None:
        if enabled():
            _report_render_error(engine, error)

    for name in ("render_chat_async", "render_cmpl_async"):
        patcher.wrap(llm.renderer, name, before=started, after=completed, failed=failed)
    if hasattr(llm, "check_admission"):  # a version without it refuses nothing
        patcher.wrap(llm, "check_admission", failed=_report_refusal)


def _report_rendered(prompts: list[Any], context_tokens: int) -> None:
    request, total, longest = current_request(), 0, 0
    for prompt in prompts:
        if (tokens := prompt.get("prompt_token_ids")) is None:
            return request.tokenization_completed(None)
        total, longest = total + len(tokens), max(longest, len(tokens))
    request.tokenization_completed(total if prompts else None)
    # No room for one token of output, or too long once media is expanded: refused further on.
    return request.prompt_too_long(longest) if longest >= context_tokens else None


def _report_render_error(engine: Engine, error: Exception) -> None:
    request = current_request()
    if getattr(error, "parameter", None) in _LENGTH_PARAMETERS:
        # The error's own count is only a lower bound: vLLM stops tokenizing at the limit.
        request.prompt_too_long()
        return
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    if any(name.startswith("vllm.multimodal") for name in modules) and request.id is not None:
        engine.report("media_prefill_failed", request=request, error_type=type(error).__name__)
    request.tokenization_failed(error)


def _report_refusal(error: Exception, *_: Any, **__: Any) -> None:
    if type(error).__name__ in _OVERLOADS:
        current_request().overloaded()
    elif type(error).__name__ == "EngineFaultedError":
        current_request().unavailable()
