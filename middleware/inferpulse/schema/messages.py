"""What a worker and its companion say to each other, whether that is a thread or a process.

Only a `Batch` is sent again to a companion that replaces another.
"""

from typing import Literal

import msgspec

from inferpulse.schema.codes import Condition
from inferpulse.schema.event import Event
from inferpulse.schema.facts import Fact
from inferpulse.schema.step_model import FittedModel
from inferpulse.schema.telemetry import PlannedTrace, Readings

Headers = list[tuple[bytes, bytes]]
# Under `/pulse`, those that the companion answers. One that ends in a slash takes an id.
QUERY_PATHS = (
    *("/state", "/events", "/requests", "/requests/", "/incidents/"),
    *("/usage", "/summary", "/trend", "/cache", "/runs", "/trace"),
)
TEXT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS_TYPE = "application/openmetrics-text; version=1.0.0; charset=utf-8"


class _Message(msgspec.Struct, array_like=True, gc=False, tag=True):
    pass


# To the companion.


class Hello(_Message):
    instance: str
    pid: int
    node_id: str
    # The server's main process.
    node_pid: int
    # The pickled settings, for a process.
    config: bytes = b""
    # A thread has published the events of this many facts already, up to that `seq`.
    published_facts: int = 0
    seq: int = 0


class Batch(_Message):
    # The number of facts that the worker has recorded before these.
    first: int
    facts: list[Fact]
    at: float
    # The event loop has been late since then, and still is.
    late_since: float | None


class Flushed(_Message):
    number: int


class Query(_Message):
    """An HTTP request whose token has been checked."""

    number: int
    # What follows the prefix `/pulse`, or `/metrics`.
    path: str
    query_string: bytes = b""
    headers: Headers = []
    body: bytes = b""


class More(_Message):
    """The last part of that query's answer has been sent on."""

    number: int


class Cancel(_Message):
    number: int


class EndStreams(_Message):
    """The worker is stopping."""


class Delivered(_Message):
    """That subscriber has had its last `Events`."""

    name: str


class Command(_Message):
    """Answered with `Done`."""

    number: int
    name: Literal["open", "read_devices", "export", "finish", "leave"]
    timeout: float


ToCompanion = Hello | Batch | Flushed | Query | More | Cancel | EndStreams | Delivered | Command


# To the server.


class Alive(_Message):
    pid: int
    lost_facts: int


class Saved(_Message):
    """A replacement would not need the worker's first `facts` again."""

    facts: int


class Flush(_Message):
    """Record your status, send all facts, and then answer with `Flushed`."""

    number: int
    with_responses: bool


class Restate(_Message):
    """Facts were lost. Record again those that still hold: the settings, conditions and so on."""


class Answer(_Message):
    """Part of a query's answer. With `more`, the next part follows a `More`."""

    number: int
    status: int
    headers: Headers
    body: bytes
    more: bool


class Done(_Message):
    number: int


class Events(_Message):
    name: str
    events: list[Event]


class DeviceChanged(_Message):
    device: str
    condition: Condition | None


class HostOutOfMemory(_Message):
    """The kernel has killed one of the node's processes."""


class StepModels(_Message):
    models: list[FittedModel]


class StepsLost(_Message):
    """That rank's step log must start again."""

    rank: int


class Logged(_Message):
    level: int
    text: str


class ForApp(_Message):
    """For the OpenTelemetry providers that the app has set up."""

    traces: list[PlannedTrace] = []
    logs: list[Event] = []
    metrics: Readings | None = None


ToServer = (
    Alive
    | Saved
    | Flush
    | Restate
    | Answer
    | Done
    | Events
    | DeviceChanged
    | HostOutOfMemory
    | StepModels
    | StepsLost
    | Logged
    | ForApp
)
