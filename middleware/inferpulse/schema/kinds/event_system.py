"""The pipeline's reports on itself. Each kind appears at most once a second."""

import msgspec

from inferpulse.schema.codes import Delivery
from inferpulse.schema.payload import Payload, kind


@kind("state", "bus", clears=True)
class IngressQueuePressure(Payload):
    """The set of internal queues that are over their high mark changed. Empty: all came back."""

    queues: list[str] = msgspec.field(default_factory=list)


@kind("state", "bus")
class EventsCoalesced(Payload):
    """Progress updates were superseded before they were published."""

    updates: int | None = None


@kind("state", "export")
class EventsSampled(Payload):
    """Requests were left out of traces by sampling."""

    requests: int | None = None


@kind("state", "bus")
class EventsDroppedByClass(Payload):
    """Events were lost since the last report, by consumer and delivery class. An exporter's
    lost spans and log records count as `state`."""

    dropped: dict[str, dict[Delivery, int]] = msgspec.field(default_factory=dict)


class Subscribers(Payload):
    subscribers: list[str] = msgspec.field(default_factory=list)


@kind("state", "bus")
class SubscriberLagging(Subscribers):
    """These readers began to fall behind: their queues are over half full."""


@kind("state", "bus")
class SubscriberDisconnected(Subscribers):
    """These stream readers were cut off for falling behind."""


@kind("state", "bus")
class ReducerError(Payload):
    """Events could not be applied to state. The other fields describe the last of them."""

    events: int | None = None
    event_kind: str | None = None
    error_type: str | None = None


class Exporters(Payload):
    exporters: list[str] = msgspec.field(default_factory=list)


@kind("state", "export")
class TelemetryExporterDegraded(Exporters):
    """These exporters began to fail. They keep being retried."""


@kind("state", "export", clears=True)
class TelemetryExporterRecovered(Exporters):
    """These exporters work again."""


@kind("state", "engine", "bus")
class EventSchemaIncompatibility(Payload):
    """Hook targets are missing or changed in this engine version, or a record has another
    schema version."""

    targets: list[str] = msgspec.field(default_factory=list)
    version: str | None = None


@kind("state", "engine")
class UnknownNativeEventReceived(Payload):
    """The engine sent kinds of record that this version does not know."""

    names: list[str] = msgspec.field(default_factory=list)
