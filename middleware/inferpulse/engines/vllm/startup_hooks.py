"""Hooks on the engine's start-up, which is over before any middleware exists.

The events are kept with their times, and handed to the API server when it attaches.
"""

import time
from typing import Any

from inferpulse import Pulse
from inferpulse.engines import Engine, diagnose
from inferpulse.engines.patching import Patcher
from inferpulse.engines.vllm import fields
from inferpulse.engines.vllm.description import describe_devices

# (kind, data, Unix time)
StartupEvent = tuple[str, dict[str, Any], float]


def report_startup(engine: Engine, events: list[StartupEvent]) -> None:
    for kind, data, unix_time in events:
        engine.report(kind, at=time.monotonic() - (time.time() - unix_time), **data)


class StartupHooks:
    def __init__(self, patcher: Patcher, core_class: Any) -> None:
        self.events: list[StartupEvent] = []
        self._config: Any = None
        self._failed = False
        self._began_at = 0.0
        self._backend: str | None = None
        executor = patcher.find("vllm.v1.executor.abstract", "Executor")
        patcher.wrap(
            executor,
            "__init__",
            ["vllm_config"],
            before=self._backend_started,
            after=self._backend_completed,
            failed=self._backend_failed,
        )
        patcher.wrap(
            core_class,
            "_initialize_kv_caches",
            ["vllm_config"],
            before=self._cache_started,
            after=self._cache_completed if patcher.has_fields(fields.KV_CACHE_SIZE) else None,
            failed=self._cache_failed,
        )
        # A worker in a process of its own passes on only that it failed, so it keeps the record.
        worker = patcher.find("vllm.v1.worker.worker_base", "WorkerWrapperBase")
        if worker is not None and "load_model" not in vars(worker):
            worker.load_model = lambda wrapper, *args, **kwargs: wrapper.worker.load_model(
                *args, **kwargs
            )
        for step in ("init_device", "load_model"):
            patcher.wrap(worker, step, failed=self._worker_failed)
        if hasattr(executor, "disable_extensible_kv_cache"):
            patcher.wrap(executor, "disable_extensible_kv_cache", after=self._cache_fell_back)

    def _keep(self, kind: str, **data: Any) -> None:
        self.events.append((kind, data, time.time()))

    def _backend_started(self, executor: Any, vllm_config: Any, *_: Any, **__: Any) -> None:
        self._began_at = time.monotonic()
        self._config = vllm_config
        self._backend = str(vllm_config.device_config.device_type)
        self._keep("backend_initialization_started", backend=self._backend)

    def _backend_completed(self, result: None, executor: Any, *_: Any, **__: Any) -> None:
        # Known only where the worker shares this process.
        runner = getattr(getattr(executor, "driver_worker", None), "model_runner", None)
        size = getattr(runner, "model_memory_usage", None)
        size_bytes = int(size) if size else None
        self._keep("resource_allocation_completed", resource="weights", size_bytes=size_bytes)
        duration = time.monotonic() - self._began_at
        self._keep("backend_initialization_completed", backend=self._backend, duration_s=duration)

    def _backend_failed(self, error: Exception, *_: Any, **__: Any) -> None:
        self._fail(error, "weights")

    def _worker_failed(self, error: Exception, wrapper: Any, *_: Any, **__: Any) -> None:
        self._config = wrapper.vllm_config
        self._fail(error, "weights")

    def _cache_started(self, *_: Any, **__: Any) -> None:
        self._began_at = time.monotonic()
        self._keep("kv_cache_initialization_started")

    def _cache_completed(self, layout: Any, core: Any, vllm_config: Any, *_: Any) -> None:
        # Every tensor is a view into one allocation, and `size` is that allocation's.
        size = max((tensor.size for tensor in layout.kv_cache_tensors), default=None)
        self._keep("resource_allocation_completed", resource="kv_cache", size_bytes=size)
        cache = vllm_config.cache_config
        self._keep(
            "kv_cache_initialization_completed",
            blocks=layout.num_blocks,
            block_size_tokens=cache.block_size,
            capacity_tokens=getattr(cache, "kv_cache_size_tokens", None),
            duration_s=time.monotonic() - self._began_at,
        )

    def _cache_failed(self, error: Exception, *_: Any, **__: Any) -> None:
        self._fail(error, "kv_cache")

    def _cache_fell_back(self, *_: Any, **__: Any) -> None:
        self._keep(
            "backend_fallback_activated", component="kv_cache", wanted="extensible", chosen="fixed"
        )

    def _fail(self, error: Exception, allocation: str) -> None:
        if self._failed:
            return
        self._failed = True
        found = diagnose(error)
        failure = {"cause": found.cause, "error_type": found.error_type}
        if found.cause == "out_of_memory":
            size = found.requested_bytes
            self._keep(
                "resource_allocation_failed", resource=allocation, size_bytes=size, **failure
            )
        if allocation == "kv_cache":
            self._keep("kv_cache_initialization_failed", **failure)
        # No middleware will ever exist, so this process writes the incident.
        engine = Pulse().engine
        engine.describe("vllm")
        if (config := self._config) is not None:
            describe_devices(engine, config, on_cpu=config.device_config.device_type == "cpu")
        report_startup(engine, self.events)
        engine.failed_to_start(found)
