"""Hooks on what comes before the engine: templating, tokenizing and vLLM's own admission."""

import traceback
from collections.abc import Callable
from typing import Any

from inferpulse.engines.vllm.patching import Patcher
from inferpulse.events.kinds.prefill import MediaPrefillFailed
from inferpulse.requests import engine_reports
from inferpulse.requests.handle import current_request, served_record

_LENGTH_PARAMETERS = ("input_tokens", "input_text")
_OVERLOADS = ("QueueOverflowError", "MaxQueuedTokensError")


def hook_prompts(engine: Any, patcher: Patcher, enabled: Callable[[], bool]) -> None:
    def started(*_: Any, **__: Any) -> None:
        if enabled():
            current_request().tokenization_started()

    def completed(rendered: Any, *_: Any, **__: Any) -> None:
        if enabled():
            prompts = rendered[1] if isinstance(rendered, tuple) else rendered
            current_request().tokenization_completed(_count_tokens(prompts))

    def failed(error: Exception, *_: Any, **__: Any) -> None:
        if enabled():
            _report_render_error(error)

    for name in ("render_chat_async", "render_cmpl_async"):
        patcher.wrap(engine.renderer, name, before=started, after=completed, failed=failed)
    patcher.wrap(engine.input_processor, "_validate_prompt_len", failed=_report_too_long)
    patcher.wrap(engine, "check_admission", failed=_report_overload)


def _count_tokens(prompts: list[Any]) -> int | None:
    token_lists = [prompt.get("prompt_token_ids") for prompt in prompts]
    return None if None in token_lists else sum(map(len, token_lists))


def _report_render_error(error: Exception) -> None:
    if getattr(error, "parameter", None) in _LENGTH_PARAMETERS:
        # The error's own count is only a lower bound: vLLM stops tokenizing at the limit.
        current_request().prompt_too_long()
        return
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    if any(name.startswith("vllm.multimodal") for name in modules) and (served := served_record()):
        record, store = served
        store.apply(
            record, engine_reports.note, MediaPrefillFailed(error_type=type(error).__name__)
        )
    current_request().tokenization_failed(error)


def _report_too_long(error: Exception, prompt_len: int | None = None, *_: Any, **__: Any) -> None:
    if isinstance(prompt_len, int) and prompt_len > 0:
        current_request().prompt_too_long(prompt_len)


def _report_overload(error: Exception, *_: Any, **__: Any) -> None:
    if type(error).__name__ in _OVERLOADS:
        current_request().overloaded()
