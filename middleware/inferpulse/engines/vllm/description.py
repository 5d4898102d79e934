"""The engine's sizes, stages, flags and GPUs, from vLLM's configuration."""

import math
import time
from typing import Any, NamedTuple

from inferpulse.engines import Engine
from inferpulse.engines.channel import Description, Hello
from inferpulse.engines.launch_record import record_launch
from inferpulse.engines.vllm.advice import advice_for
from inferpulse.engines.vllm.server import is_shared
from inferpulse.schema.devices import visible_devices
from inferpulse.schema.runs import Launch

_STAGES_BY_ROLE = {"kv_producer": ["prefill"], "kv_consumer": ["decode"]}
# By the part of the configuration: the fields that are named as their flags are.
_RESOLVED_FLAGS = {
    "model_config": (
        "model",
        "revision",
        "dtype",
        "quantization",
        "max_model_len",
        "enforce_eager",
    ),
    "scheduler_config": (
        *("max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold"),
        *("enable_chunked_prefill", "async_scheduling"),
    ),
    "cache_config": ("enable_prefix_caching", "gpu_memory_utilization", "kv_cache_memory_bytes"),
    "parallel_config": ("tensor_parallel_size", "pipeline_parallel_size"),
}


class Assignment(NamedTuple):
    devices: tuple[str, ...] | None
    certain: bool = True


def describe(engine: Engine, llm: Any) -> None:
    """In Python's API server."""
    from vllm.platforms import current_platform

    config, cache = llm.vllm_config, llm.vllm_config.cache_config
    attention_block = getattr(cache, "effective_attention_block_size", None) or 1
    # `block_size` is only a hybrid cache's smallest. The scheduler's hooks know exactly.
    block_size = math.lcm(cache.block_size, attention_block)
    engine.describe(**_facts(config), block_size=block_size, shared=is_shared(llm))
    engine._record_launch(_launch(config))
    describe_capacity(engine, llm)
    cores = len(getattr(llm.engine_core, "core_engines", ())) or 1
    describe_devices(engine, config, on_cpu=current_platform.is_cpu(), cores=cores)
    for kind, data in _platform_events():
        engine.report(kind, **data)


def describe_core(core: Any, hello: Hello) -> None:
    """In an engine core, for a server that has no vLLM of its own to ask."""
    from vllm import __version__
    from vllm.platforms import current_platform

    config = core.vllm_config
    devices, certain = assigned_devices(config, on_cpu=current_platform.is_cpu())
    hello.description = Description(
        {"name": "vllm", "version": __version__, **_facts(config)},
        advice_for(config),
        [config.model_config.served_model_name],
        None if devices is None else list(devices),
        certain,
        config.parallel_config.world_size,
        _launch(config),
        getattr(core, "engine_index", 0),
    )
    hello.kv_tokens, hello.batch_slots = _capacity(config)
    hello.startup += [(kind, data, time.time()) for kind, data in _platform_events()]


def describe_capacity(engine: Engine, llm: Any) -> None:
    """Of all the engine cores, whose number can change."""
    engines = len(getattr(llm.engine_core, "core_engines", ())) or 1
    kv_tokens, slots = _capacity(llm.vllm_config)
    engine.describe(kv_capacity_tokens=kv_tokens * engines or None, batch_slots=slots * engines)


def describe_devices(engine: Engine, config: Any, *, on_cpu: bool, cores: int = 1) -> None:
    devices, certain = assigned_devices(config, on_cpu=on_cpu)
    engine.set_devices(devices, certain=certain, total=config.parallel_config.world_size * cores)


def assigned_devices(config: Any, *, on_cpu: bool) -> Assignment:
    """Visible does not mean used. It never asks CUDA, which would take memory on a card."""
    if on_cpu:
        return Assignment(())
    parallel = config.parallel_config
    # vLLM takes an empty variable as unset.
    visible = visible_devices() or None
    if physical := getattr(parallel, "assigned_physical_gpu_ids", None):
        visible = tuple(map(str, physical))
    replicas = parallel.data_parallel_size
    placed_by_others = (
        parallel.distributed_executor_backend in ("ray", "external_launcher")
        or getattr(parallel, "data_parallel_backend", "mp") == "ray"
        or (replicas > 1 and parallel.data_parallel_size_local != replicas)
    )
    if placed_by_others:
        return Assignment(visible, visible is not None and len(visible) <= parallel.world_size)
    # An engine core of a dense model takes itself for the only one, but knows its place.
    replicas = max(replicas, (getattr(parallel, "data_parallel_rank_local", None) or 0) + 1)
    count = getattr(parallel, "local_world_size", parallel.world_size) * replicas
    return Assignment((visible or tuple(map(str, range(count))))[:count])


def _facts(config: Any) -> dict[str, Any]:
    scheduler = config.scheduler_config
    facts = {
        "context_tokens": config.model_config.max_model_len,
        # vLLM refuses past this limit only after a stream's 200. Our gate gives a real 429.
        "max_requests": getattr(scheduler, "max_num_queued_reqs", None) or None,
        "stages": _stages(config),
        "step_tokens": scheduler.max_num_batched_tokens,
        "chunk_tokens": scheduler.long_prefill_token_threshold or None,
    }
    if scheduler.policy == "priority":
        facts |= {"priority_order": "lower_first", "priority_header": "X-Vllm-Priority"}
    return facts


def _launch(config: Any) -> Launch:
    flags = {
        name.replace("_", "-"): getattr(getattr(config, part), name, None)
        for part, names in _RESOLVED_FLAGS.items()
        for name in names
    }
    flags["dtype"] = str(flags["dtype"]).removeprefix("torch.")
    flags["kv-cache-dtype"] = config.cache_config.cache_dtype
    flags["scheduling-policy"] = config.scheduler_config.policy
    drafts = getattr(getattr(config, "speculative_config", None), "num_speculative_tokens", None)
    return record_launch({**flags, "speculative-config.num_speculative_tokens": drafts})


def _capacity(config: Any) -> tuple[int, int]:
    """One engine core's KV tokens, which are 0 if not known, and its slots."""
    scheduler = config.scheduler_config
    slots = getattr(scheduler, "max_num_active_seqs", None) or scheduler.max_num_seqs
    return getattr(config.cache_config, "kv_cache_size_tokens", None) or 0, slots


def _platform_events() -> list[tuple[str, dict[str, Any]]]:
    from vllm.platforms import current_platform

    events: list[tuple[str, dict[str, Any]]] = []
    if getattr(type(current_platform), "is_inferpulse_fallback", False):
        events.append(("cpu_fallback_activated", {}))
    if current_platform.is_cpu():
        events.append(("device_selected", {"device": "cpu"}))
    return events


def _stages(config: Any) -> list[str]:
    role = getattr(getattr(config, "kv_transfer_config", None), "kv_role", None)
    generates = getattr(config.model_config, "runner_type", "generate") == "generate"
    stages = _STAGES_BY_ROLE.get(role or "", ["prefill", "decode"]) if generates else ["prefill"]
    ranks = config.parallel_config.pipeline_parallel_size
    return stages + [f"pipeline_rank_{n}" for n in range(ranks) if ranks > 1]
