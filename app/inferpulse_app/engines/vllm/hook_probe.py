"""Puts our real hooks on the installed vLLM's classes, with no engine, to see which targets fit.

Run by `doctor`, in a process of its own: it takes seconds, and leaves the classes patched.
"""

import importlib
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from queue import Queue
from types import SimpleNamespace
from typing import Any

from inferpulse.common.internal_errors import InternalErrors
from inferpulse.engines.patching import Patcher
from inferpulse.engines.vllm import fields, sequences
from inferpulse.engines.vllm.memory_errors import MemoryErrorInbox
from inferpulse.engines.vllm.plugin import SELECTION_MODULE, leave_front_end_open
from inferpulse.engines.vllm.prompts import hook_prompts
from inferpulse.engines.vllm.scheduler_hooks import SchedulerHooks
from inferpulse.engines.vllm.startup_hooks import StartupHooks
from inferpulse_app.diagnosis.probe_process import run_as_probe

_AUTO_TAKES_PYTHON = (
    "under `auto`, this vLLM may choose Python because inferpulse's plugin is installed. "
    "Set VLLM_USE_RUST_FRONTEND=1, or VLLM_PLUGINS= to run with no plugin"
)


def try_hooks() -> dict[str, Any]:
    import vllm  # noqa: F401 - a broken installation is an error, and not a list of targets

    errors = InternalErrors()
    patcher = Patcher(errors.note)
    api = _try_api_server(patcher)
    scheduler = _try_engine_core(patcher, errors)
    hooks = None if not api else "scheduler" if scheduler else "api"
    missing = sorted(set(patcher.missing))
    return {"hooks": hooks, "missing": missing, "front_end": list(_check_front_end(errors))}


def _check_front_end(errors: InternalErrors) -> Iterator[tuple[str, str]]:
    """Each finding's status and text. Under `auto`, the model and the flags have a say too."""
    from vllm import envs

    choice = getattr(envs, "VLLM_USE_RUST_FRONTEND", False)
    if choice is False:
        yield "info", "vLLM takes its Python front end, unless the model or a flag needs Rust"
    elif envs.VLLM_RUST_FRONTEND_PATH is None:
        yield "fail" if choice else "warn", "this vLLM has no Rust front end (vllm-rs) to start"
    elif choice:
        yield "info", "vLLM takes its Rust front end"
    elif _keeps_auto_open():
        yield "ok", "vLLM chooses its front end as it would without inferpulse"
    else:
        yield "warn", _AUTO_TAKES_PYTHON
    patcher = Patcher(errors.note)
    patcher.has_fields(fields.OUTPUTS)
    core = patcher.find("vllm.v1.engine.core", "EngineCoreProc")
    patcher.has(core, "preprocess_add_request", ["request"])
    patcher.has(core, "abort_requests", ["request_ids"])
    if patcher.missing:
        where = "behind Rust or with the engine alone, the scheduler cannot be hooked"
        yield "info" if choice is False else "warn", f"{where}: {', '.join(patcher.missing)}"


def _keeps_auto_open() -> bool:
    with suppress(ImportError, AttributeError):
        selection = importlib.import_module(SELECTION_MODULE)
        leave_front_end_open()
        ours = metadata.entry_points(group="vllm.general_plugins", name="inferpulse")
        return all(map(selection._frontend_neutral, ours))
    return False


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
