"""`plan` and `compare` against what real engines then do. Each case takes about nine minutes.

CASES chooses some by their numbers, and KEEP is a folder in which their history is kept.
"""

import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import traces
from benchmarks.planning import engines, traffic
from benchmarks.report import row, target
from inferpulse_app.planning.limit import Limit
from inferpulse_app.planning.replay import Replay
from inferpulse_app.simulation.engine import EngineShape
from tests.planning.recording import true_limit
from tests.support.step_times import TIMINGS

RECORDED_S, RECORDED_SHARE = 70, 0.45
_VLLM = EngineShape(16, 131_072, block_size=16)
_SGLANG = EngineShape(16, 131_072, mixes_prompts=False, booked_tokens=4096)


class Case(NamedTuple):
    engine: str
    timing: str
    trace: str
    shape: EngineShape
    change: dict[str, int]
    target_s: float = 1.0


CASES = (
    Case("vllm", "card", "conv", _VLLM, {"slots": 32}),
    Case(
        "vllm", "other_shape", "agents", _VLLM._replace(kv_tokens=65_536), {"kv_tokens": 196_608}, 3
    ),
    Case("vllm", "slow_prefill", "mixed", _VLLM._replace(slots=32), {"chunk_tokens": 512}, 2),
    Case("vllm", "other_coefficients", "code", _VLLM, {"step_tokens": 1024}),
    Case("sglang", "other_coefficients", "conv", _SGLANG, {"kv_tokens": 16_384}, 2),
    Case("sglang", "card", "agents", _SGLANG._replace(slots=8), {"step_tokens": 2048}, 3),
    Case("vllm", "real", "small", _VLLM._replace(slots=4, kv_tokens=16_384), {"slots": 8}, 5),
)


def run() -> None:
    print(f"  {traces.describe()}")
    for number in map(int, os.environ.get("CASES", "").split() or range(len(CASES))):
        case = CASES[number]
        print(f"\n  {number}: {case.engine}, {case.timing}, {case.trace}", flush=True)
        with tempfile.TemporaryDirectory() as temporary:
            (folder := Path(os.environ.get("KEEP", temporary), str(number))).mkdir(parents=True)
            _Trial(case, folder).run()


class _Trial:
    def __init__(self, case: Case, folder: Path) -> None:
        self._case, self._folder = case, folder
        self._arrivals, self._recorded = traffic.named(case.trace), (0.0, 0.0)

    def run(self) -> None:
        case = self._case
        with self._started(case.shape) as node:
            self._arrivals = self._at_recorded_speed(node)
            node.run(self._arrivals, 1)
            self._recorded, load = node.last_range, node.load
            limit = self._check(node, "as recorded", (0.7, 0.9))
            row("recorded at, and `capacity.load` there", f"{1 / limit:.2f} of capacity; {load}")
            self._compare("the same engine at 0.9", node.last_range, 1)
        changed = case.shape._replace(**case.change)
        before, after = (engines.flags_of(case.engine, one) for one in (case.shape, changed))
        (change,) = (f"{flag}={value}" for flag, value in after.items() - before.items())
        with self._started(changed) as node:
            node.run(self._arrivals[:10], 2)
            self._check(node, change, (0.9,), "--set", change)
        if case.timing != "real":
            with self._started(case.shape, 1.1) as node:
                node.run(self._arrivals[: len(self._arrivals) // 2], 0.8 * limit)
                self._compare("10% slower, at 0.8", node.last_range, 1.1)

    def _started(self, shape: EngineShape, slowdown: float = 1) -> Any:
        case = self._case
        return engines.started(
            case.engine, shape, case.timing, case.target_s, self._folder, slowdown
        )

    def _at_recorded_speed(self, node: engines.Node) -> traffic.Arrivals:
        """The trace's first requests. Their speed comes from the formula, or else from a trial."""
        case, arrivals = self._case, self._arrivals[:200]
        node.run(self._arrivals[:5], 2)
        if case.timing == "real":
            arrivals = arrivals[:60]
            trial = Limit(lambda scale: node.run(arrivals, scale), 0.2)
            scale = RECORDED_SHARE * trial.find(0.99, 1.3)
            return [(at / scale, ask) for at, ask in arrivals]
        for _ in range(4):
            limit = true_limit(
                arrivals, case.shape, TIMINGS[case.timing], first_token_target=case.target_s
            )
            found = [(at / (RECORDED_SHARE * limit), ask) for at, ask in arrivals]
            growth = (RECORDED_S / found[-1][0]) ** 0.7
            arrivals = self._arrivals[: max(int(len(arrivals) * growth), 120)]
        return found

    def _check(
        self, node: engines.Node, label: str, shares: tuple[float, ...], *more: str
    ) -> float:
        """The search for the real limit begins near the estimate, which only shortens it."""
        plan = self._plan(*more)
        estimate, low, high = (plan["max_scale"][key] for key in ("estimate", "low", "high"))
        search = Limit(lambda scale: node.run(self._arrivals, scale), 0.95 * (estimate or 2))
        real = search.find(0.99, 1.125)
        row(f"{label}: `max_scale`", f"{estimate} ({low} to {high}), really {real:.3f}")
        if estimate is None:
            row("  withheld", " ".join(plan["notes"]))
        else:
            target("  its error", abs(100 * (estimate / real - 1)), 10, "%")
            row("  inside its range", "met" if low <= real <= high else "MISSED")
        for share in shares:
            replay = node.run(self._arrivals, share * real)
            self._judge(share, self._plan(*more, "--scale", share * real), replay)
        return real

    def _judge(self, share: float, plan: dict[str, Any], real: Replay) -> None:
        for label, measure, percent, most in (
            ("median total time", "duration_s", 50, 5),
            ("p90 first token", "ttft_s", 90, 10),
        ):
            if plan["predicted"] is not None:
                ours, true = (
                    plan["predicted"][measure][f"p{percent}"],
                    real.percentile(measure, percent),
                )
                title = f"  at {share}: {label}, {ours:.3f} s for {true:.3f}"
                target(title, abs(100 * (ours / true - 1)), most, "%")

    def _plan(self, *more: object) -> dict[str, Any]:
        since, until = self._recorded
        return engines.command(self._folder, "plan", "--since", since, "--until", until, *more)

    def _compare(self, label: str, later: tuple[float, float], true: float) -> None:
        ranges = (f"{since}..{until}" for since, until in (self._recorded, later))
        found = engines.command(self._folder, "compare", *ranges)
        verdicts = {verdict for verdict in found["verdict"].values() if verdict}
        is_right = verdicts == {"same" if true == 1 else "slower"}
        row(f"`compare`, {label}", f"{found['step_time_ratio']}: {'met' if is_right else 'MISSED'}")
