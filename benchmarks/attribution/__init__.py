"""Whether delays name the right cause and culprit, on real vLLM with simulated step times."""

import asyncio
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import traces
from benchmarks.attribution import load
from benchmarks.attribution.truth import Truth, busy_seconds
from benchmarks.report import at_least, row, target
from inferpulse.companion.analysis.requests.costs import NOTABLE_DELAY_S
from tests.support.engine_server import MODEL
from tests.support.servers import BIN
from tests.support.step_times import TIMINGS
from tests.support.vllm_server import LONG_CONTEXT, LONG_CONTEXT_ENV, VllmServer
from tests.support.waiting import wait_until

QUIET_S, DISTURBED_S = 60, 120
# Seconds into each trace at which the quiet and the disturbed run begin.
QUIET_FROM, DISTURBED_FROM = 600, 840
SETTINGS = {"tenant_from": "header:x-team", "strict": 0, "console": "off"}


def run() -> None:
    row("load", traces.describe())
    for name in os.environ.get("TIMINGS", "card,other_coefficients,other_shape").split(","):
        print(f"\n  Step times: {name}")
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder))


def measure(timing: str, folder: Path) -> None:
    command = [BIN / "inferpulse", "serve", MODEL, *LONG_CONTEXT, "--max-num-seqs", load.SLOTS]
    command += ["--num-gpu-blocks-override", load.KV_TOKENS // 16, "--disable-uvicorn-access-log"]
    command += ["--worker-cls", "benchmarks.attribution.witnesses.Worker"]
    command += ["--middleware", "benchmarks.attribution.witnesses.Middleware"]
    env = {**LONG_CONTEXT_ENV, "SCRIPTED_TIMING": timing, "SCRIPTED_OVERLAP": "1"}
    journal = {"journal_dir": folder / "journal", "progress_interval": 5}
    with VllmServer(command, folder, env=env, **SETTINGS, **journal) as server:
        server.wait_until_ready()
        quiet = asyncio.run(load.replay(server, "q", quiet_arrivals(timing)))
        report_step_error(server)
        mixed = [
            one for n in ("conv", "code") for one in traces.arrivals(n, DISTURBED_S, DISTURBED_FROM)
        ]
        disturbed = asyncio.run(load.replay(server, "d", mixed, load.disturbances(DISTURBED_S)))
        timelines = wait_until(lambda: read_journal(folder / "journal", len(quiet + disturbed)))
        charged = sum(usage["gpu_seconds"] for usage in server.usage().values())
        truth = Truth(server, TIMINGS[timing], timelines, time.time() - time.monotonic())
    named = [name for name in quiet if names_a_culprit(timelines[name])]
    target(
        f"quiet run: of {len(quiet)} requests, given a culprit",
        100 * len(named) / len(quiet),
        1,
        "%",
    )
    score(truth, quiet, timelines, "quiet run", with_target=False)
    score(truth, disturbed, timelines, "disturbed run", with_target=True)
    error = abs(charged / busy_seconds(truth.steps) - 1)
    target("GPU seconds against the worker's busy time", 100 * error, 2, "%")


def quiet_arrivals(timing: str) -> list[traces.Arrival]:
    """The conversation trace, less the prompts that are a disturbance by themselves."""
    step_s, found = TIMINGS[timing], traces.arrivals("conv", QUIET_S, QUIET_FROM)
    longest_s = step_s([(1, 0, False)]) + 0.9 * NOTABLE_DELAY_S
    kept = [one for one in found if step_s([(one.prompt, 0, True)]) < longest_s]
    row("long prompts left out of the quiet run", f"{len(found) - len(kept)} of {len(found)}")
    return kept


def report_step_error(server: VllmServer) -> None:
    """Each prediction was made before its step was learnt. The first steps are not left out."""
    events = server.admin.get("/pulse/trace").json()["traceEvents"]
    steps = [event for event in events if "expected_ms" in event.get("args", ())]
    errors = [abs(step["args"]["expected_ms"] * 1000 / step["dur"] - 1) for step in steps]
    target(f"step-time error, mean of {len(steps)} steps", 100 * statistics.mean(errors), 6, "%")
    row("  their median, and the largest", f"{statistics.median(errors):.1%}, {max(errors):.0%}")
    prefills = [
        error for error, step in zip(errors, steps, strict=True) if step["name"] == "prefill"
    ]
    row(f"  of the {len(prefills)} that had a prompt", f"{100 * statistics.mean(prefills):.2f}%")


def read_journal(folder: Path, expected: int) -> dict[str, Any] | None:
    """By the name that the load gave each request."""
    lines = (line for path in folder.glob("*.jsonl") for line in path.read_text().split("\n")[:-1])
    timelines = [json.loads(line)["timeline"] for line in lines if '"timeline"' in line]
    found = {load.name_in(timeline["client_id"]): timeline for timeline in timelines}
    return found if len(found) >= expected else None


def names_a_culprit(timeline: dict[str, Any]) -> bool:
    return any(delay["request_id"] for delay in timeline["delays"])


def score(
    truth: Truth, names: list[str], timelines: dict[str, Any], label: str, *, with_target: bool
) -> None:
    """A delay over the threshold, on either side, needs one of the same cause and culprit on the
    other side that is at least half as long, and at most twice."""
    tallies: dict[str, list[int]] = {}
    for name in names:
        true = truth.delays_of(name)
        reported = {
            (d["cause"], d["request_id"] or d["tenant"]): d["seconds"]
            for d in timelines[name]["delays"]
            # The sum of many short prompts names no request, and claims no delay of that length.
            if d["request_id"] or d["cause"] != "other_prefill"
        }
        for key in true.keys() | reported.keys():
            true_s, reported_s = true.get(key, 0), reported.get(key, 0)
            if max(true_s, reported_s) < NOTABLE_DELAY_S:
                continue
            tally = tallies.setdefault(key[0], [0, 0, 0])
            if true_s / 2 <= reported_s <= true_s * 2:
                tally[0] += 1
                continue
            tally[1] += reported_s >= NOTABLE_DELAY_S
            tally[2] += true_s >= NOTABLE_DELAY_S
            if os.environ.get("VERBOSE"):
                print(f"    {name} {key}: {reported_s:.3f} s reported, {true_s:.3f} s true")
    for cause, (right, wrong, missed) in sorted(tallies.items()):
        row(f"{label}: {cause}", f"{right} right, {wrong} wrong, {missed} missed")
    if with_target:
        right, wrong, missed = map(sum, zip(*tallies.values(), strict=True))
        at_least(
            f"{label}: F1 over {len(names)} requests",
            2 * right / (2 * right + wrong + missed),
            0.98,
        )
