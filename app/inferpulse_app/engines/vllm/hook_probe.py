"""Puts our real hooks on the installed vLLM's classes, with no engine, to see which targets fit.

Run by `doctor`, in a process of its own: it takes seconds, and leaves the classes patched.
"""

from queue import Queue
from types import SimpleNamespace
from typing import Any

from inferpulse.common.internal_errors import InternalErrors
from inferpulse.engines.patching import Patcher
from inferpulse.engines.vllm import fields, sequences
from inferpulse.engines.vllm.memory_errors import MemoryErrorInbox
from inferpulse.engines.vllm.prompts import hook_prompts
from inferpulse.engines.vllm.scheduler_hooks import SchedulerHooks
from inferpulse.engines.vllm.startup_hooks import StartupHooks
from inferpulse_app.diagnosis.probe_process import run_as_probe


def try_hooks() -> dict[str, Any]:
    import vllm  # noqa: F401 - a broken installation is an error, and not a list of targets

    errors = InternalErrors()
    patcher = Patcher(errors.note)
    api = _try_api_server(patcher)
    scheduler = _try_engine_core(patcher, errors)
    hooks = None if not api else "scheduler" if scheduler else "api"
    return {"hooks": hooks, "missing": sorted(set(patcher.missing))}


def _try_api_server(patcher: Patcher) -> bool:
    llm = patcher.find("vllm.v1.engine.async_llm", "AsyncLLM")
    processor = patcher.find("vllm.v1.engine.output_processor", "OutputProcessor")
    if llm is None or processor is None:
        return False
    llm.renderer = patcher.find("vllm.renderers.base", "BaseRenderer")
    engine: Any = None  # only a hook that fires needs one
    hook_prompts(engine, llm, patcher, lambda: False)
    patcher.has_fields(fields.STATS)
    return sequences.fits(patcher, processor)


def _try_engine_core(patcher: Patcher, errors: InternalErrors) -> bool:
    client = patcher.find("vllm.v1.engine.core_client", "AsyncMPClient")
    core = patcher.find("vllm.v1.engine.core", "EngineCoreProc")
    scheduler = patcher.find("vllm.v1.core.sched.scheduler", "Scheduler")
    if core is None or scheduler is None or not patcher.has(client, "get_output_async"):
        return False
    StartupHooks(patcher, core)
    scheduler.connector = scheduler.ec_connector = None
    scheduler.requests = {}
    cache = patcher.find("vllm.v1.core.kv_cache_manager", "KVCacheManager")
    allocate = getattr(cache, "allocate_slots", None)
    scheduler.kv_cache_manager = SimpleNamespace(enable_caching=False, allocate_slots=allocate)
    queue = patcher.find("vllm.v1.core.sched.request_queue", "FCFSRequestQueue")
    scheduler.waiting = queue and queue()
    core.scheduler, core.output_queue = scheduler, Queue()
    hooks = SchedulerHooks(core, errors, MemoryErrorInbox())
    patcher.note_missing(*hooks.missing)
    return hooks.working


if __name__ == "__main__":
    run_as_probe(try_hooks)
