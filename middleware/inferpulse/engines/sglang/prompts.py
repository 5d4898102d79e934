"""Hooks on what comes before the scheduler: templating, tokenizing and the length check."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from inferpulse import current_request
from inferpulse.engines.patching import Patcher

_REPORTED = "_inferpulse_too_long"
# A batch may be tokenized prompt by prompt, and then each would be counted twice.
_in_batch = ContextVar("inferpulse_in_batch", default=False)


def hook_prompts(
    manager: Any, handlers: Iterable[Any], patcher: Patcher, enabled: Callable[[], bool]
) -> None:
    """`handlers` serve the OpenAI routes. They apply a chat template before the manager is called,
    on a thread that does not have the request's context."""

    def started(*_: Any, **__: Any) -> None:
        if enabled():
            current_request().tokenization_started()

    def validated(problem: str | None, *_: Any, **__: Any) -> None:
        if not problem:
            started()

    def batch_started(*_: Any, **__: Any) -> None:
        _in_batch.set(True)
        started()

    def batch_completed(tokenized: Any, *_: Any, **__: Any) -> None:
        _in_batch.set(False)
        completed(tokenized)

    def completed(tokenized: Any, *_: Any, **__: Any) -> None:
        if enabled() and not _in_batch.get():
            prompts = tokenized if isinstance(tokenized, list) else [tokenized]
            ids = [prompt.input_ids for prompt in prompts]
            known = all(one is not None for one in ids)
            current_request().tokenization_completed(sum(map(len, ids)) if known else None)

    def refused(error: Exception, obj: Any, input_ids: Any, *_: Any, **__: Any) -> None:
        if enabled() and input_ids is not None and _is_too_long(manager, obj, len(input_ids)):
            current_request().tokenization_completed(len(input_ids))
            current_request().prompt_too_long(len(input_ids))
            vars(error)[_REPORTED] = True

    def failed(error: Exception, *_: Any, **__: Any) -> None:
        if enabled() and _REPORTED not in vars(error):
            current_request().tokenization_failed(error)

    for handler in handlers:
        patcher.wrap(handler, "_validate_request", after=validated)
    patcher.wrap(manager, "_tokenize_one_request", before=started, after=completed, failed=failed)
    batch = "_batch_tokenize_and_process"
    patcher.wrap(manager, batch, before=batch_started, after=batch_completed, failed=failed)
    patcher.wrap(manager, "_validate_one_request", ["obj", "input_ids"], failed=refused)


def _is_too_long(manager: Any, obj: Any, prompt_tokens: int) -> bool:
    """The prompt alone, or with the output that it asks for."""
    wanted = obj.sampling_params.get("max_new_tokens")
    total = prompt_tokens + manager.num_reserved_tokens + (wanted if type(wanted) is int else 0)
    return bool(prompt_tokens > manager.max_req_input_len or total > manager.max_req_len)
