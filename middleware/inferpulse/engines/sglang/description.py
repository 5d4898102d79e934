"""The engine's sizes, stages and GPUs, and the flags that would shorten each kind of delay."""

import os
import time
from typing import Any

from inferpulse.engines import Engine
from inferpulse.engines.channel import Description, Hello
from inferpulse.engines.launch_record import record_launch
from inferpulse.schema.runs import Launch

# Set by `inferpulse serve` when it has found no accelerator.
CPU_FALLBACK_VARIABLE = "_INFERPULSE_SGLANG_CPU_FALLBACK"
_RESOLVED_FLAGS = (
    *("model_path", "revision", "dtype", "quantization", "kv_cache_dtype", "attention_backend"),
    *("tp_size", "pp_size", "dp_size", "mem_fraction_static", "chunked_prefill_size"),
    *("enable_mixed_chunk", "disable_radix_cache", "disable_overlap_schedule", "schedule_policy"),
    *("speculative_algorithm", "speculative_num_draft_tokens"),
)


def priority_sign() -> int:
    """What makes the priority that goes first the lowest, or 0 if SGLang ignores priorities."""
    from sglang.srt.runtime_context import get_schedule

    if not get_schedule().enable_priority_scheduling:
        return 0
    return 1 if get_schedule().schedule_low_priority_values_first else -1


def describe(engine: Engine, manager: Any) -> None:
    """What the HTTP process knows by itself."""
    from sglang.srt.runtime_context import get_device, get_disagg

    engine.describe(**_facts(manager), shared=manager.tokenizer_ipc_name is not None)
    engine._record_launch(_launch())
    if get_disagg().disaggregation_mode in ("prefill", "decode"):
        engine._pair()
    if get_device().device == "cpu":
        engine.set_devices(())
    for kind, data in _platform_events():
        engine.report(kind, **data)


def describe_scheduler(scheduler: Any, hello: Hello) -> None:
    """In a scheduler, for a server that has no SGLang of its own to ask."""
    from sglang import __version__
    from sglang.srt.runtime_context import get_parallel, get_serving

    parallel, facts = get_parallel(), _facts(scheduler)
    hello.description = Description(
        {"name": "sglang", "version": __version__, "step_tokens": hello.step_tokens, **facts},
        _advice(hello.batch_slots * parallel.num_dp_ranks, hello),
        [get_serving().served_model_name],
        devices=[],
        devices_are_certain=True,
        world_size=parallel.tp_size * parallel.pp_size if parallel.nnodes > 1 else None,
        launch=_launch(),
    )
    hello.startup += [(kind, data, time.time()) for kind, data in _platform_events()]


def _facts(part: Any) -> dict[str, Any]:
    """`part` is a tokenizer manager or a scheduler."""
    from sglang.srt.runtime_context import get_disagg, get_parallel

    role, ranks = get_disagg().disaggregation_mode, get_parallel().pp_size
    stages = [role] if role in ("prefill", "decode") else ["prefill", "decode"]
    stages = stages if part.is_generation else ["prefill"]
    return {
        "context_tokens": part.max_req_len,
        "stages": stages + [f"pipeline_rank_{n}" for n in range(ranks) if ranks > 1],
        "priority_order": {1: "lower_first", -1: "higher_first"}.get(priority_sign()),
    }


def _launch() -> Launch:
    from sglang.srt.runtime_context import get_server_args

    resolved = get_server_args().resolved_dict()
    return record_launch({name.replace("_", "-"): resolved.get(name) for name in _RESOLVED_FLAGS})


def _platform_events() -> list[tuple[str, dict[str, Any]]]:
    from sglang.srt.runtime_context import get_device

    events: list[tuple[str, dict[str, Any]]] = []
    if CPU_FALLBACK_VARIABLE in os.environ:
        events.append(("cpu_fallback_activated", {}))
    if get_device().device == "cpu":
        events.append(("device_selected", {"device": "cpu"}))
    return events


def describe_schedulers(engine: Engine, hellos: list[Hello]) -> None:
    from sglang.srt.runtime_context import get_parallel

    if devices := sorted({hello.device for hello in hellos if hello.device is not None}):
        engine.set_devices(devices, total=len(devices) * get_parallel().nnodes)
    if ranks := [hello for hello in hellos if hello.reports_steps]:
        slots = sum(rank.batch_slots for rank in ranks)
        engine.describe(
            block_size=ranks[0].page_size,
            kv_capacity_tokens=sum(rank.kv_tokens for rank in ranks),
            batch_slots=slots,
            step_tokens=ranks[0].step_tokens,
        )
        engine.set_advice(_advice(slots, ranks[0]))


def _advice(slots: int, rank: Hello) -> dict[Any, str]:
    from sglang.srt.runtime_context import get_parallel, get_schedule

    schedule, more_slots = get_schedule(), f"--max-running-requests (now {slots})"
    # Unless it is given, a microbatch's size follows the slots.
    size = get_parallel().pp_max_micro_batch_size
    if size and size * get_parallel().pp_size < rank.batch_slots:
        more_slots = f"--pp-max-micro-batch-size (now {size})"
    chunk = f"--chunked-prefill-size (now {rank.step_tokens})"
    if (schedule.chunked_prefill_size or 0) <= 0:
        prefill = "Set --chunked-prefill-size (now off) and --enable-mixed-chunk"
    elif schedule.enable_mixed_chunk:
        prefill = f"Lower {chunk}"
    else:
        prefill = f"Set --enable-mixed-chunk (now off) and lower {chunk}"
    room = "Give the KV cache more room, with --mem-fraction-static or --kv-cache-dtype fp8_e4m3"
    more_kv = f"{room}, or add a replica."
    return {
        "other_prefill": f"{prefill}, so that decoding goes on between a long prompt's chunks.",
        "batch_full": f"Raise {more_slots}, or add a replica.",
        "kv_full": more_kv,
        "cache_evicted": f"{room}. `inferpulse cache` says how much would be enough.",
        "preempted": more_kv,
        "server_busy": "Raise --tokenizer-worker-num, or give the HTTP process more CPU.",
    }
