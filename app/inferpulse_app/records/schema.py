"""The fields that the commands use, with their types. Others are ignored, as `v:1` asks."""

from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from inferpulse.schema.timeline import Count, Number, SavedEvent, Seconds, Timeline, UnixTime

READY = ("accepting", "degraded")

T = TypeVar("T", covariant=True)
S = TypeVar("S")


class Parsed(NamedTuple, Generic[T]):
    value: T
    # As it came, for `--json`.
    raw: Any


def parse(raw: Any, schema: type[S]) -> Parsed[S]:
    """Raises `msgspec.ValidationError`, which names the field."""
    return Parsed(msgspec.convert(raw, schema), raw)


class Gap(Struct):
    reason: str
    lost: Count | None = None


class RequestFields(Struct, kw_only=True):
    """What a request's timeline and the data of its events have in common."""

    client_id: str | None = None
    tenant: str | None = None
    met_targets: bool | None = None
    path: str | None = None
    model: str | None = None
    status_code: Count | None = None
    reason: str | None = None
    ttft_s: Seconds | None = None
    duration_s: Seconds | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    time_per_output_token_s: Seconds | None = None


class RequestData(RequestFields):
    index: Count | None = None
    queue: str | None = None
    preempted: bool | None = None
    prompt_tokens: Count | None = None


class AffectedRequest(Timeline):
    """From an incident, which cannot say whether it is still in flight."""


class Node(Struct):
    status: str
    name: str | None = None
    id: Annotated[str, Meta(pattern=r"\A[!-~]{1,128}\Z")] | None = None
    reasons: list[str] = []
    uptime_s: Seconds | None = None
    failed_checks: list[str] = []
    warnings: dict[str, str | None] = {}
    fallbacks: dict[str, str | None] = {}


class Capacity(Struct):
    headroom: Number | None = None
    load: Number | None = None
    limited_by: str | None = None
    max_concurrent: Count | None = None
    queued: Count | None = None


class Admission(Struct):
    mode: str | None = None
    signal: str | None = None
    reserved_slots: Count | None = None
    prediction_error_ratio: Number | None = None


class Misses(Struct):
    cause: str
    requests: Count


class Attainment(Struct):
    tenant: str | None = None
    met: Count = 0
    missed: Count = 0
    attainment_ratio: Number | None = None
    goodput_requests_per_s: Number | None = None
    misses: list[Misses] = []


class Targets(Attainment):
    window_s: Seconds | None = None
    tenants: list[Attainment] = []


class Engine(Struct):
    name: str | None = None
    version: str | None = None
    hooks: str | None = None
    front_end: str | None = None
    models: list[str] = []
    running: Count | None = None
    waiting: Count | None = None
    cpu_fallback: bool = False


class Cache(Struct):
    usage_ratio: Number | None = None
    under_pressure: bool = False
    preemptions: Count | None = None


class Reading(Struct, kw_only=True):
    time: UnixTime | None = None
    memory_used_bytes: Count | None = None
    memory_total_bytes: Count | None = None
    memory_source: str | None = None
    memory_neighbour_bytes: Count | None = None
    utilization_ratio: Number | None = None
    sm_activity_ratio: Number | None = None
    tensor_activity_ratio: Number | None = None
    memory_bandwidth_ratio: Number | None = None
    power_watts: Number | None = None
    temperature_celsius: Number | None = None


class Device(Reading):
    id: str
    index: Count | None = None
    name: str | None = None
    status: str | None = None
    reasons: list[str] = []
    workload: str | None = None
    xids: dict[str, Count] = {}

    @property
    def is_healthy(self) -> bool:
        return self.status == "ok"


class ListedIncident(Struct):
    time: UnixTime
    summary: str
    id: str = ""
    cause: str | None = None
    node: str | None = None
    path: str | None = None


class HistoryState(Struct):
    enabled: bool = False
    working: bool | None = None


class EventStats(Struct):
    internal_errors: dict[str, Count] = {}


class Worker(Struct):
    hung: bool = False


class State(Struct):
    instance: str
    time: UnixTime
    node: Node
    version: str | None = None
    in_flight: Count | None = None
    totals: dict[str, Count] = {}
    workers: list[Worker] = []
    capacity: Capacity = field(default_factory=Capacity)
    admission: Admission = field(default_factory=Admission)
    targets: Targets = field(default_factory=Targets)
    engine: Engine = field(default_factory=Engine)
    cache: Cache = field(default_factory=Cache)
    devices: list[Device] = []
    host: Reading = field(default_factory=Reading)
    incidents: list[ListedIncident] = []
    history: HistoryState = field(default_factory=HistoryState)
    exporters: dict[str, bool] = {}
    events: EventStats = field(default_factory=EventStats)


class DrainReport(Struct):
    status: str
    reasons: list[str]
    in_flight: Count
    finished: Count
    cut: Count
    remaining: list[str] = []


class Incident(Struct):
    time: UnixTime
    cause: str
    summary: str
    id: str = ""
    version: str | None = None
    node: str | None = None
    host: str | None = None
    pid: Count | None = None
    in_flight: Count | None = None
    triggers: list[SavedEvent] = []
    requests: list[AffectedRequest] = []
    state: State | None = None
    device_history: dict[str, list[Reading]] = {}
    events: list[SavedEvent] = []

    def __post_init__(self) -> None:
        # The first release named only the host.
        self.node = self.node or self.host
        for request in self.requests:
            request.node = request.node or self.node
