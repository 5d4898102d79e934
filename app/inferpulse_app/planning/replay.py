"""One replay: some traffic, at some speed, on some variant of the node. And what came of it."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from inferpulse.companion.analysis.steps.totals import SavedModel
from inferpulse.schema.runs import RecordedRequest
from inferpulse.schema.step_model import Work
from inferpulse.schema.summary import MAX_TENANTS, MEASURES, PERCENTILES
from inferpulse.schema.tenants import PRIORITIES, Targets
from inferpulse.server.admission.request_policy import RequestPolicy
from inferpulse_app.planning.traffic import Arrival
from inferpulse_app.planning.variant import Variant
from inferpulse_app.simulation.job import Job
from inferpulse_app.simulation.node import SimulatedNode

# A step is unlike those that were seen if one of its counts is this many times the largest.
UNLIKE = 1.25
_PROGRESS_EVERY = 500


class Result(NamedTuple):
    """Of one request. It has times only if it was completed."""

    tenant: str | None
    # Its time over its target, for the worse of the two. It is infinite if it got no answer, and
    # `None` if it is not judged.
    strain: float | None
    ttft_s: float | None = None
    time_per_output_token_s: float | None = None
    duration_s: float | None = None
    was_refused: bool = False

    @classmethod
    def recorded(cls, request: RecordedRequest) -> "Result":
        strain = None if request.met_targets is None else 0 if request.met_targets else math.inf
        if request.outcome != "completed":
            return cls(request.tenant, strain, was_refused=request.outcome == "rejected")
        return cls(request.tenant, strain, request.ttft_s, request.token_time_s, request.duration_s)


@dataclasses.dataclass
class Replay:
    results: list[Result]
    # Of the engines' busy time: the share in steps unlike any that were seen, and the mean number
    # of doublings by which the steps were larger than those.
    extrapolated: float = 0.0
    reach: float = 0.0

    @cached_property
    def strains(self) -> list[float]:
        return sorted(one.strain for one in self.results if one.strain is not None)

    @property
    def misses(self) -> int:
        return sum(strain > 1 for strain in self.strains)

    @property
    def attainment(self) -> float | None:
        return 1 - self.misses / len(self.strains) if self.strains else None

    def percentile(self, measure: str, percent: int) -> float | None:
        values = sorted(v for one in self.results if (v := getattr(one, measure)) is not None)
        return quantile(values, percent / 100) if values else None

    def describe(self) -> dict[str, Any]:
        """The tenant with the most misses is first."""
        by_tenant = defaultdict(list)
        for one in self.results:
            by_tenant[one.tenant].append(one)
        parts = [(tenant, Replay(results)) for tenant, results in by_tenant.items()]
        parts.sort(key=lambda part: (-part[1].misses, -len(part[1].results), part[0] or ""))
        tenants = [{"tenant": tenant, **part._figures()} for tenant, part in parts[:MAX_TENANTS]]
        return {**self._figures(), "tenants": tenants}

    def _figures(self) -> dict[str, Any]:
        times = {
            measure: {f"p{p}": _rounded(self.percentile(measure, p)) for p in PERCENTILES}
            for measure in MEASURES[:3]
        }
        refused = sum(one.was_refused for one in self.results)
        counts = {"requests": len(self.results), "refused": refused, "missed": self.misses}
        return {**counts, "attainment": _rounded(self.attainment), **times}


def quantile(ranked: Sequence[float], share: float) -> float:
    """The least value that this share of them does not exceed."""
    return ranked[max(math.ceil(len(ranked) * share - 1e-9), 1) - 1]


@dataclasses.dataclass
class Replayer:
    model: SavedModel
    recorded: Variant
    # Called now and then, with the requests that have been replayed since the last call.
    on_progress: Callable[[int], None]
    # What a first token takes beyond the engine's steps, on its way there and back.
    latency_s: float = 0.0

    def run(self, arrivals: Sequence[Arrival], variant: Variant, scale: float) -> Replay:
        """The results are in the order of `arrivals`."""
        results: dict[int, Result] = {}
        busy_s = unlike_s = doublings = 0.0
        reach_of = self.model.reach

        def note_steps(work: Work, seconds: float) -> None:
            nonlocal busy_s, unlike_s, doublings
            busy_s += seconds
            if (reach := reach_of(work)) > UNLIKE:
                unlike_s += seconds
                doublings += seconds * math.log2(min(reach, 1024))

        config, learnt = variant.config, self.model.as_learnt()
        for numbers in _share_out(arrivals, variant):
            node = SimulatedNode(
                variant.shape, self.model.seconds, config, on_steps=note_steps, learnt=learnt
            )
            policies = self._policies(node, variant, (arrivals[n] for n in numbers))
            jobs = self._play(node, [arrivals[n] for n in numbers], policies, scale)
            for number, job, policy in zip(numbers, jobs, policies, strict=True):
                results[number] = self._judge(job, policy.targets)
        ordered = [results[number] for number in range(len(arrivals))]
        return Replay(ordered, unlike_s / (busy_s or 1), doublings / (busy_s or 1))

    def _policies(
        self, node: SimulatedNode, variant: Variant, arrivals: Iterable[Arrival]
    ) -> list[RequestPolicy]:
        """A gateway or a request itself may have set its own, which hold until ours are changed."""
        keeps_own = variant.target_settings == self.recorded.target_settings
        known: dict[object, RequestPolicy] = {}
        policies = []
        for request in (arrival.recorded.request for arrival in arrivals):
            targets = request.demand.first_token_target_s, request.demand.token_time_target_s
            if (policy := known.get(key := (request.tenant, request.priority, targets))) is None:
                policy = node.policies.policy_for(request.tenant)
                if keeps_own:
                    bands = (n for n, name in enumerate(PRIORITIES) if name == request.priority)
                    level = next(bands, policy.level[0]), 0
                    policy = policy._replace(level=level, targets=Targets(*targets))
                known[key] = policy
            policies.append(policy)
        return policies

    def _play(
        self,
        node: SimulatedNode,
        arrivals: list[Arrival],
        policies: list[RequestPolicy],
        scale: float,
    ) -> list[Job]:
        jobs, clock, first_at = list[Job](), node.clock, arrivals[0].at

        def send_next() -> None:
            jobs.append(node.send(arrivals[len(jobs)].ask, policy=policies[len(jobs)]))
            if len(jobs) < len(arrivals):
                clock.later((arrivals[len(jobs)].at - first_at) / scale - clock.now, send_next)
            if not len(jobs) % _PROGRESS_EVERY:
                self.on_progress(_PROGRESS_EVERY)

        clock.later(0, send_next)
        clock.run()
        return jobs

    def _judge(self, job: Job, targets: Targets) -> Result:
        """As a node judges a real one."""
        tenant, has_target = job.ask.tenant, targets != (None, None)
        if job.status not in (200, None):
            return Result(tenant, math.inf if has_target else None, was_refused=job.status == 429)
        duration_s = (job.ended_at or 0) - job.sent_at + self.latency_s
        ttft_s = duration_s if job.ttft_s is None else job.ttft_s + self.latency_s
        token_time_s = job.token_time_s
        strain = max(
            ttft_s / (targets[0] or math.inf), (token_time_s or 0) / (targets[1] or math.inf)
        )
        if job.status is None:
            return Result(tenant, strain if strain > 1 else None)
        first_s = None if job.ask.operation == "embeddings" else ttft_s
        return Result(tenant, strain if has_target else None, first_s, token_time_s, duration_s)


def _share_out(arrivals: Sequence[Arrival], variant: Variant) -> Iterator[list[int]]:
    """For each engine, the places of its requests. Where it is not as recorded, they go in turn."""
    engines, by_engine = variant.setup.sizes.get("engines", 1), defaultdict(list)
    for number, arrival in enumerate(arrivals):
        run, request = arrival.recorded
        if variant.replicas is not None:
            key: object = number % (variant.replicas * variant.ranks * engines)
        elif arrival.is_guessed and request.demand.handover is None:
            key = run, number % variant.ranks, number % engines
        else:
            key = run, request.demand.rank, number % engines
        by_engine[key].append(number)
    return iter(by_engine.values())


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
