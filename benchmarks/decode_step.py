"""Time that the hooks add to a decode step of vLLM's real engine core."""

import os
import queue
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from benchmarks.report import row, target
from benchmarks.rounds import serve_rounds, variant_processes
from tests.support.engine_server import MODEL
from tests.support.vllm_server import PORTABLE

BATCHES = (8, 64, 256)
ROUNDS = 5
STEPS = 200
HOOKED = ("schedule", "update_from_output")


def timed(method: Callable[..., Any], spent: list[float], sign: int) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        began = time.thread_time()
        result = method(*args, **kwargs)
        spent[0] += sign * (time.thread_time() - began)
        return result

    return wrapper


def run_variant(name: str) -> None:
    """The hooks sit between two timers, since a step's own time varies by more than they cost."""
    os.environ.update(PORTABLE, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    from vllm import EngineArgs, LLMEngine, SamplingParams

    from inferpulse.common.internal_errors import InternalErrors
    from inferpulse.engines.vllm.memory_errors import MemoryErrorInbox
    from inferpulse.engines.vllm.scheduler_hooks import SchedulerHooks

    arguments = EngineArgs(
        MODEL,
        worker_cls="tests.support.scripted_worker.ScriptedWorker",
        enforce_eager=True,
        max_model_len=1024,
        max_num_seqs=max(BATCHES),
        num_gpu_blocks_override=8192,
    )
    engine = LLMEngine.from_engine_args(arguments)
    core, spent = engine.engine_core.engine_core, [0.0]
    core.output_queue = queue.Queue[Any]()
    for method in HOOKED:
        setattr(core.scheduler, method, timed(getattr(core.scheduler, method), spent, -1))
    if name == "hooked":
        hooks = SchedulerHooks(core, InternalErrors(), MemoryErrorInbox())
        hooks.add_client(0)
    for method in HOOKED:
        setattr(core.scheduler, method, timed(getattr(core.scheduler, method), spent, 1))

    def reports_so_far() -> int:
        if name != "hooked" or hooks.steps is None:
            return 0
        number, reports = hooks.steps.take(0)
        return number + len(reports)

    def between_timers(batch: int) -> float:
        ids = [str(number) for number in range(batch)]
        for request_id in ids:
            params = SamplingParams(max_tokens=900, detokenize=False)
            engine.add_request(request_id, {"prompt_token_ids": [1, 2, 3, 4]}, params)
        for _ in range(10):
            engine.step()
        assert core.scheduler.get_request_counts() == (batch, 0)
        spent[0], before = 0.0, reports_so_far()
        for _ in range(STEPS):
            engine.step()
        took = spent[0] / STEPS
        assert (reports_so_far() - before >= STEPS) == (name == "hooked")
        engine.abort_request(ids)
        engine.step()
        return took

    serve_rounds(between_timers)


def run() -> None:
    added: dict[int, list[float]] = defaultdict(list)
    with variant_processes(__name__, ["stock", "hooked"]) as rounds:
        for _ in range(ROUNDS):
            for batch in BATCHES:
                added[batch].append(rounds["hooked"](batch) - rounds["stock"](batch))
    medians = [statistics.median(added[batch]) * 1e6 for batch in BATCHES]
    for batch, median in zip(BATCHES, medians, strict=True):
        target(f"mean for a step of {batch} sequences", median, 25, " µs")
    row(f"at {BATCHES[-1]} / at {BATCHES[0]}", f"{medians[-1] / medians[0]:.2f}")


if __name__ == "__main__":
    run_variant(*sys.argv[1:])
