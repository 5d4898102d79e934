"""The facts that a server records. All that the companion says is derived from these.

Times are `time.monotonic()`, which all of a host's processes share. `request` is a request's id.
"""

from typing import Any, Literal

import msgspec

from inferpulse.schema.admission import Refused, Rule
from inferpulse.schema.cache import CacheReport, Outline
from inferpulse.schema.codes import Condition, Operation, Outcome, Reason, Source
from inferpulse.schema.devices import DeviceSelection, Diagnosis
from inferpulse.schema.engine import EngineFacts
from inferpulse.schema.event import Filter
from inferpulse.schema.response import SeenResponse
from inferpulse.schema.runs import Launch
from inferpulse.schema.status import NodeStatus
from inferpulse.schema.telemetry import Destination, SpanId
from inferpulse.schema.tenants import Targets, Tenant

# The reports of `inferpulse.Request` that reach a timeline, and a few of our own.
ReportName = Literal[
    "tokenization_started",
    "tokenization_completed",
    "tokenization_failed",
    "prompt_too_long",
    "queued",
    "overtaken",
    "prefill_started",
    "prompt_counted",
    "media_started",
    "media_completed",
    "prefill_progress",
    "preempted",
    "resumed",
    "tokens",
    "finished",
    "cache_recorded",
    "expect_reports",
    "reports_lost",
    "violation",
]
# An engine's own name for a sequence.
Key = int | str


class _Fact(msgspec.Struct, array_like=True, gc=False, tag=True):
    at: float


# A request, as the middleware sees it.


class Received(_Fact):
    request: str
    path: str | None
    operation: Operation
    client_id: str | None
    tenant: str | None
    trace_parent: SpanId | None
    session: str | None = None


class BodyRead(_Fact):
    request: str
    model: str | None
    stream: bool | None
    session: str | None = None
    outline: Outline | None = None
    max_tokens: int | None = None
    size: int | None = None


class PolicyChosen(_Fact):
    request: str
    tenant: str | None
    priority: str | None
    targets: Targets


class Predicted(_Fact):
    request: str
    ttft_s: float


class Queued(_Fact):
    """It waits for admission."""

    request: str
    ahead: int


class Held(_Fact):
    """What it waited for last, told when its wait is over."""

    request: str
    rule: Rule


class TurnedAway(_Fact):
    request: str
    refused: Refused


class Admitted(_Fact):
    request: str


class ResponseStarted(_Fact):
    request: str
    status_code: int
    streams: bool


class ResponseAdvanced(_Fact):
    request: str
    response: SeenResponse
    # No engine has reported on the request, so its chunks stand for its tokens.
    is_only_source: bool


class Ended(_Fact):
    request: str
    # When its HTTP exchange ended. Its work may have gone on until `at`.
    answered_at: float
    outcome: Outcome
    reason: Reason | None
    source: Source
    status_code: int | None
    error_type: str | None
    response: SeenResponse


# What an engine reports.


class Reported(_Fact):
    """One call on a request's handle."""

    request: str
    name: ReportName
    values: tuple[int | float | str | None, ...]


class Tokens(_Fact):
    """A step's tokens, each as (request, index of the sequence, count)."""

    counts: list[tuple[str, int, int]]


class Bound(_Fact):
    """A request's sequence was sent to the engine, whose steps name it by `key`."""

    request: str
    key: Key
    # Choices of one prompt have the same.
    prompt: int = 0


class Steps(_Fact):
    """Reports for one rank's step log. `analysis/steps/receiver.py` has their format."""

    rank: int
    # A scheduler's are still in MessagePack: the server passes them on unread.
    reports: list[Any] | bytes
    # How many reports the scheduler has made before these, and our clock less its own.
    number: int | None = None
    offset: float = 0.0


class WholeStep(_Fact):
    """A step with its whole batch. `rows` is `None` if that could not be read."""

    rank: int
    seconds: float | None
    # (request, new tokens, tokens from before)
    rows: list[tuple[str | None, int, int]] | None
    on_loop: bool
    waiting: int | None
    kv_usage: float | None


class CacheUsed(_Fact):
    """One call on a `PrefixCache`. A hooked scheduler's reports come among its `Steps` instead."""

    rank: int
    report: CacheReport
    request: str | None
    index: int


class StepsTimed(_Fact):
    """Recorded only while traces are exported."""

    steps: int
    durations: list[float]
    running: int | None


class EngineDescribed(_Fact):
    facts: EngineFacts
    # The node's other workers feed the same engine.
    shared: bool
    advice: dict[str, str]
    # Its GPUs on all hosts.
    total_devices: int | None
    step_tokens: int | None
    chunk_tokens: int | None
    launch: Launch


class RanOutOfMemory(_Fact):
    diagnosis: Diagnosis
    source: Source


class EngineDied(_Fact):
    diagnosis: Diagnosis
    # By the kernel, for want of memory.
    was_killed: bool


# The worker itself.


class Emitted(_Fact):
    """An event that is published as it is."""

    kind: str
    # In JSON.
    data: bytes
    source: Source
    request: str | None


class Starting(_Fact):
    """From now on, an end without a stop is an incident."""


class Serving(_Fact):
    """The app has started."""

    node_id: str
    destinations: list[Destination]


class DevicesChosen(_Fact):
    devices: DeviceSelection
    # The node's processes are this one and all below it.
    top_pid: int


class TenantsListed(_Fact):
    """Those of `tenants_file`."""

    tenants: dict[str, Tenant]


class ConditionsChanged(_Fact):
    """Those that hold in this worker."""

    conditions: list[Condition]


class DrainChanged(_Fact):
    in_flight: int
    refuse_at: float
    cut_at: float


class Retiring(_Fact):
    """This worker stops, and the node goes on."""


class Stopped(_Fact):
    finished: int | None = None
    cut: int | None = None


class StatusRead(_Fact):
    status: NodeStatus


class Ticked(_Fact):
    """Time has passed, and all that was known until then has been recorded."""


class LoopWasLate(_Fact):
    since: float
    # The share of that time which was garbage collection.
    collecting: float


class Subscribed(_Fact):
    """A callback of `Pulse.subscribe` begins, or with no filter, ends."""

    name: str
    only: Filter | None


class SpanEnded(_Fact):
    """One that was made in the server. The fields are those of the SDK's `ReadableSpan`."""

    name: str
    context: SpanId
    parent: SpanId | None
    kind: int
    start_time: int | None
    end_time: int | None
    status: tuple[int, str | None]
    attributes: dict[str, Any]
    events: list[tuple[str, dict[str, Any], int]]
    links: list[tuple[SpanId, dict[str, Any]]]
    # Name, version and schema URL.
    scope: tuple[str, str | None, str | None] | None
    # In JSON, unless it is the node's own.
    resource: bytes | None


Fact = (
    Received
    | BodyRead
    | PolicyChosen
    | Predicted
    | Queued
    | Held
    | TurnedAway
    | Admitted
    | ResponseStarted
    | ResponseAdvanced
    | Ended
    | Reported
    | Tokens
    | Bound
    | Steps
    | WholeStep
    | CacheUsed
    | StepsTimed
    | EngineDescribed
    | RanOutOfMemory
    | EngineDied
    | Emitted
    | Starting
    | Serving
    | DevicesChosen
    | TenantsListed
    | ConditionsChanged
    | DrainChanged
    | Retiring
    | Stopped
    | StatusRead
    | Ticked
    | LoopWasLate
    | Subscribed
    | SpanEnded
)
