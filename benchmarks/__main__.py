"""`python -m benchmarks [NAME ...]`. Exits 0 whether or not a target is met: it measures."""

import importlib
import os
import platform
import sys

BENCHMARKS = (
    "stream_cost",
    "vllm_load",
    "front_ends",
    "sglang_load",
    "loop_calls",
    "decode_step",
    "attribution",
    "prefix_cache",
    "prompt_cost",
    "real_model_steps",
    "step_log_memory",
    "sharing",
    "sglang_sharing",
    "overload",
    "agents",
    "never_worse",
    "admission_decision",
    "planning",
    "planning_simulated",
    "open_streams",
    "million_requests",
    "history",
    "health_latency",
    "hang_report",
    "hung_collector",
)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"Unknown benchmark {unknown.pop()!r}; choose from {', '.join(BENCHMARKS)}.")
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_DISABLE_TELEMETRY="1")
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}")
    for name in names or BENCHMARKS:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{name}: {(module.__doc__ or '').splitlines()[0]}", flush=True)
        module.run()


main(sys.argv[1:])
