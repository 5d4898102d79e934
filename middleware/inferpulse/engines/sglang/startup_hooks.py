"""Hooks on a scheduler's start-up. Once it is built, they put the other hooks on it."""

import os
from typing import Any

from inferpulse import Pulse
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.engines import Engine
from inferpulse.engines.channel import Hello
from inferpulse.engines.detached.events import ALONE_VARIABLE
from inferpulse.engines.patching import Patcher
from inferpulse.engines.sglang.description import describe_scheduler
from inferpulse.engines.sglang.scheduler_hooks import SchedulerHooks
from inferpulse.engines.startup import StartupLog
from inferpulse.schema.devices import visible_devices

_GIB = 2**30


class StartupHooks:
    def __init__(self, scheduler_class: type, errors: InternalErrors) -> None:
        self._errors = errors
        self._log = log = StartupLog(_make_engine)
        self.patcher = patcher = Patcher(errors.note)
        patcher.wrap(
            scheduler_class,
            "__init__",
            after=self._on_built,
            failed=lambda error, *_, **__: log.fail(error, None),
        )
        patcher.wrap(
            scheduler_class,
            "init_tp_model_worker",
            before=self._backend_started,
            after=self._backend_completed,
            failed=lambda error, *_, **__: log.fail(error, "weights"),
        )
        patcher.wrap(
            scheduler_class,
            "init_memory_pools",
            before=log.cache_started,
            failed=lambda error, *_, **__: log.fail(error, "kv_cache"),
        )
        # The cache gets its last size only after the graphs are captured.
        patcher.wrap(scheduler_class, "init_model_worker", after=self._cache_completed)

    def _backend_started(self, *_: Any, **__: Any) -> None:
        from sglang.srt.runtime_context import get_device

        self._log.backend_started(str(get_device().device))

    def _backend_completed(self, result: None, scheduler: Any) -> None:
        # It is a fall in free memory, which on the host is also other processes' doing.
        size = _gpu() and scheduler.tp_worker.model_runner.weight_load_mem_usage
        self._log.backend_completed(int(size * _GIB) if size and size > 0 else None)

    def _cache_completed(self, result: None, scheduler: Any) -> None:
        size = getattr(scheduler.tp_worker.model_runner.token_to_kv_pool, "mem_usage", None)
        tokens, page_size = scheduler.max_total_num_tokens, scheduler.page_size
        size_bytes = int(size * _GIB) if size else None
        self._log.cache_completed(size_bytes, tokens // page_size, page_size, tokens)

    def _on_built(self, result: None, scheduler: Any, *_: Any, **__: Any) -> None:
        from sglang.srt.runtime_context import get_spec, is_scheduler_io_rank

        hello = Hello(
            missing=self.patcher.missing.copy(),
            startup=self._log.events,
            device=_gpu(),
            page_size=scheduler.page_size,
            kv_tokens=scheduler.max_total_num_tokens,
            batch_slots=scheduler.max_running_requests,
            step_tokens=scheduler.chunked_prefill_size or scheduler.max_prefill_tokens,
        )
        speculates = not scheduler.spec_algorithm.is_none()
        decode_tokens = (speculates and get_spec().speculative_num_draft_tokens) or 1
        if os.environ.get(ALONE_VARIABLE) and is_scheduler_io_rank():
            describe_scheduler(scheduler, hello)
        hooks = SchedulerHooks(scheduler, hello, self._errors)
        hooks.install(reports_steps=is_scheduler_io_rank(), decode_tokens=decode_tokens)
        hooks.listen()


def _gpu() -> str | None:
    """This scheduler's, as `CUDA_VISIBLE_DEVICES` would name it."""
    from sglang.srt.runtime_context import get_device

    if get_device().device != "cuda":
        return None
    visible, index = visible_devices(), get_device().gpu_id
    return visible[index] if visible and index < len(visible) else str(index)


def _make_engine() -> Engine:
    engine = Pulse().engine
    engine.describe("sglang")
    engine.set_devices(list(filter(None, [_gpu()])))
    return engine
