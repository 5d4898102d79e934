"""Hooks on vLLM's start-up."""

from typing import Any

from inferpulse import Pulse
from inferpulse.engines import Engine
from inferpulse.engines.patching import Patcher
from inferpulse.engines.startup import StartupLog
from inferpulse.engines.vllm import fields
from inferpulse.engines.vllm.description import describe_devices


class StartupHooks:
    def __init__(self, patcher: Patcher, core_class: Any) -> None:
        self._log = StartupLog(self._make_engine)
        self.events = self._log.events
        self._config: Any = None
        self._cache_bytes: int | None = None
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
            before=self._log.cache_started,
            after=self._cache_completed if patcher.has_fields(fields.KV_CACHE_SIZE) else None,
            failed=self._cache_failed,
        )
        if patcher.has_fields(fields.KV_CACHE_SIZE):
            patcher.wrap(executor, "initialize_from_config", before=self._cache_planned)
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

    def _backend_started(self, executor: Any, vllm_config: Any, *_: Any, **__: Any) -> None:
        self._config = vllm_config
        self._log.backend_started(str(vllm_config.device_config.device_type))

    def _backend_completed(self, result: None, executor: Any, *_: Any, **__: Any) -> None:
        # Known only where the worker shares this process.
        runner = getattr(getattr(executor, "driver_worker", None), "model_runner", None)
        size = getattr(runner, "model_memory_usage", None)
        self._log.backend_completed(int(size) if size else None)

    def _backend_failed(self, error: Exception, *_: Any, **__: Any) -> None:
        self._log.fail(error, "weights")

    def _worker_failed(self, error: Exception, wrapper: Any, *_: Any, **__: Any) -> None:
        self._config = wrapper.vllm_config
        self._log.fail(error, "weights")

    def _cache_planned(self, executor: Any, layouts: list[Any], *_: Any) -> None:
        # Every tensor is a view into one allocation, and `size` is that allocation's.
        self._cache_bytes = max((one.size for one in layouts[0].kv_cache_tensors), default=None)

    def _cache_completed(self, layout: Any, core: Any, vllm_config: Any, *_: Any) -> None:
        cache, size = vllm_config.cache_config, self._cache_bytes
        tokens = getattr(cache, "kv_cache_size_tokens", None)
        self._log.cache_completed(size, layout.num_blocks, cache.block_size, tokens)

    def _cache_failed(self, error: Exception, *_: Any, **__: Any) -> None:
        self._log.fail(error, "kv_cache")

    def _cache_fell_back(self, *_: Any, **__: Any) -> None:
        self._log.keep(
            "backend_fallback_activated", component="kv_cache", wanted="extensible", chosen="fixed"
        )

    def _make_engine(self) -> Engine:
        engine = Pulse().engine
        engine.describe("vllm")
        if (config := self._config) is not None:
            describe_devices(engine, config, on_cpu=config.device_config.device_type == "cpu")
        return engine
