"""What history keeps of a run, so that it can be replayed or compared with another.

These are part of history's format. A release may add fields with defaults, at the end of an array.
"""

import math
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from inferpulse.schema.step_model import Work
from inferpulse.schema.timeline import Count, UnixTime

Value = bool | int | float | str
# How much of each run `/pulse/runs` gives. Each has the one before.
RunDetail = Literal["setup", "steps", "requests"]
MAX_REPLAYED = 100_000
# Fewer than this show no limit.
LEAST_REQUESTS = 30

# The settings of ours that change what a request gets.
RECORDED_SETTINGS = (
    *("admission", "max_concurrent", "max_queue", "max_kv_usage", "queue_timeout"),
    *("first_token_target", "token_time_target", "first_token_timeout", "request_timeout"),
)
_KV = "kv_capacity_tokens"
_FOUND_SIZES = (_KV, "engines")
# An engine sizes its cache from the memory that is free, which differs a little at each start.
_SAME_KV = 0.02


class Launch(Struct, frozen=True):
    """How an engine was started, without secrets. Flags are named as on its command line."""

    flags: dict[str, Value] = {}
    variables: dict[str, Value] = {}
    # Of the libraries beneath the engine.
    versions: dict[str, str] = {}


class Setup(Struct, kw_only=True):
    """All that one run may have had differently from another."""

    engine: str | None = None
    model: str | None = None
    # By package, with the engine's under its name.
    versions: dict[str, str] = {}
    gpus: list[str] = []
    flags: dict[str, Value] = {}
    variables: dict[str, Value] = {}
    # As `Engine.describe` names them. `engines` is the number of workers with one each.
    sizes: dict[str, Count] = {}
    # Those of `RECORDED_SETTINGS` that were given.
    settings: dict[str, Value | None] = {}
    tenants: dict[str, dict[str, Any]] = {}

    def changes_to(self, later: "Setup") -> dict[str, tuple[Any, Any]]:
        """By name, the value in each. One that is not set is `None`."""
        old, new = self._by_name(), later._by_name()
        if math.isclose(old.get(_KV, 0), new.get(_KV, 0), rel_tol=_SAME_KV):
            old[_KV] = new[_KV] = None
        return {n: (old.get(n), new.get(n)) for n in old | new if old.get(n) != new.get(n)}

    def _by_name(self) -> dict[str, Any]:
        # An engine's flags give its other sizes.
        sizes = {n: size for n, size in self.sizes.items() if not self.flags or n in _FOUND_SIZES}
        return {
            "engine": self.engine,
            "served_model": self.model,
            "gpus": self.gpus or None,
            **{f"{package}_version": version for package, version in self.versions.items()},
            **self.flags,
            **self.variables,
            **sizes,
            **self.settings,
            **{f"tenants.{n}.{k}": v for n, own in self.tenants.items() for k, v in own.items()},
        }


class Demand(Struct, array_like=True, omit_defaults=True, gc=False):
    """What a replay needs of one request, beyond its timeline."""

    prompt_tokens: Count | None = None
    max_tokens: Count | None = None
    body_bytes: Count | None = None
    # In microseconds: from its receipt until the engine had it, less any wait for admission.
    handover: Count | None = None
    first_token_target_s: float | None = None
    token_time_target_s: float | None = None
    # The number of its lookup in the prefix cache. Numbers rise within a run.
    lookup: Count | None = None
    # Its prompt begins as earlier sequences did. For each: how much lower the number of that one's
    # lookup is, and the tokens that they have in common. The longest is last.
    shared: tuple[tuple[Count, Count], ...] = ()
    rank: Count = 0
    sequences: Count = 1
    prompts: Count = 1


class StepTotal(NamedTuple):
    """The sums over some steps of about one make-up. The last five are a `Work`'s."""

    steps: Annotated[int, Meta(gt=0)]
    microseconds: Annotated[int, Meta(gt=0)]
    tokens: Annotated[int, Meta(gt=0)]
    sequences: Count
    context: Count
    pairs: Count
    prefills: Count

    @property
    def mean_s(self) -> float:
        return self.microseconds / self.steps / 1e6

    @property
    def mean_work(self) -> Work:
        return Work(*(round(total / self.steps) for total in self[2:]))


class RecordedRequest(Struct, array_like=True, gc=False):
    received_at: UnixTime
    tenant: str | None
    priority: str | None
    operation: str | None
    outcome: str | None
    reason: str | None
    met_targets: bool | None
    ttft_s: float | None
    token_time_s: float | None
    duration_s: float
    cached_tokens: Count | None
    output_tokens: Count | None
    demand: Demand


class RecordedRun(Struct, kw_only=True):
    """A node from its start to its stop, or the part of that in a range."""

    node: str | None
    node_id: str | None
    # `None` for a run of a release that did not record them.
    started_at: UnixTime | None = None
    setup: Setup | None = None
    # For each quarter of an hour that overlaps the range: its first and last request's times,
    # and the number of its requests.
    traffic: list[tuple[UnixTime, UnixTime, Count]] = []
    steps: list[StepTotal] = []
    requests: list[RecordedRequest] = []

    @property
    def first_at(self) -> float:
        return self.traffic[0][0] if self.traffic else self.started_at or 0.0

    @property
    def began_at(self) -> float:
        """Its start, or its first request's time if that was not recorded."""
        return self.started_at or self.first_at

    @property
    def last_at(self) -> float:
        return self.traffic[-1][1] if self.traffic else self.first_at


class RunsAnswer(Struct):
    """What `/pulse/runs` serves. The oldest is first."""

    runs: list[RecordedRun]
    problems: list[str] = []


class Forecast(Struct, kw_only=True):
    """From a node's replay of its own recent traffic."""

    since: UnixTime
    until: UnixTime
    requests: Count
    # That traffic over the most that would stay on target, and why that is not known if it is not.
    load: float | None = None
    withheld: str | None = None
    # Multiples of that traffic, each with the attainment there.
    curve: list[tuple[float, float]] = []
    advice: str | None = None
