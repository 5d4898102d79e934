"""Whether the node takes work, and how much."""

import msgspec

from inferpulse.schema.codes import Condition, PressureLevel, Resource
from inferpulse.schema.payload import Payload, kind


@kind("state", "node")
class NodeStarting(Payload):
    """The process began to start serving."""

    version: str | None = None


@kind("state", "node", clears=True)
class NodeAcceptingRequests(Payload):
    """The status became `accepting`."""


class NodeReasons(Payload):
    reasons: list[Condition] = msgspec.field(default_factory=list)


@kind("state", "node")
class NodeDegraded(NodeReasons):
    """The status became `degraded`, or its reasons changed."""


@kind("state", "node")
class NodeUnavailable(NodeReasons):
    """The status became `unavailable`, or its reasons changed."""


@kind("state", "node")
class NodeDraining(Payload):
    """A drain began, or got a deadline. New requests are refused after `notice_s`; running
    ones are cut after `deadline_s`, if it is set."""

    in_flight: int | None = None
    notice_s: float | None = None
    deadline_s: float | None = None


@kind("terminal", "node")
class NodeStopped(Payload):
    """Serving ended. Since the drain began, `finished` requests ended by themselves and `cut`
    were cut off."""

    finished: int | None = None
    cut: int | None = None


@kind("state", "engine")
class AvailableModelSetChanged(Payload):
    """The served models and LoRA adapters changed. Lists up to 256 of each."""

    models: list[str] = msgspec.field(default_factory=list)
    adapters: list[str] = msgspec.field(default_factory=list)


@kind("state", "engine")
class AvailableStageSetChanged(Payload):
    """The stages that this node can serve now: `prefill`, `decode`, `pipeline_rank_N`."""

    stages: list[str] = msgspec.field(default_factory=list)


class FreeCapacity(Payload):
    free: int | None = None
    limit: int | None = None


@kind("state", "node")
class RequestCapacityChanged(FreeCapacity):
    """How many further requests would be admitted at once; null with no limit.
    At most once a second."""


@kind("state", "engine")
class LaneCapacityChanged(FreeCapacity):
    """Free batch slots. At most once a second."""


@kind("state", "engine")
class SessionCapacityChanged(FreeCapacity):
    """How many sequences of the full context length free KV memory would still hold.
    At most once a second."""


@kind("state", "node")
class ResourcePressureChanged(Payload):
    """The overall level moved. `resource` is the one nearest its limit."""

    level: PressureLevel | None = None
    resource: Resource | None = None
    usage_ratio: float | None = None
