"""Warnings, fallbacks and failures that are not one request's outcome."""

import msgspec

from inferpulse.schema.codes import Condition, Violation
from inferpulse.schema.kinds.resource import Failure
from inferpulse.schema.payload import Payload, kind


@kind("diagnostic", "node", "wire", "engine", "nvml", "export")
class WarningRaised(Payload):
    """A warning holds until `warning_cleared` names the same `key`."""

    key: str | None = None
    message: str | None = None


@kind("diagnostic", "node", "wire", "engine", "nvml", "export", clears=True)
class WarningCleared(Payload):
    """That warning no longer holds."""

    key: str | None = None


@kind("diagnostic", "engine")
class RecoverableNativeFailure(Failure):
    """The engine had an error and survived it."""


@kind("diagnostic", "node", "wire", "engine", "nvml", "export")
class FallbackApplied(Payload):
    """A lesser path is in use for `feature`, such as wire-only observation."""

    feature: str | None = None
    message: str | None = None


@kind("diagnostic", "node")
class DegradedOperationEntered(Payload):
    """The first degrading condition appeared."""

    reasons: list[Condition] = msgspec.field(default_factory=list)


@kind("diagnostic", "node", clears=True)
class DegradedOperationExited(Payload):
    """The last degrading condition cleared."""

    duration_s: float | None = None


@kind("terminal", "engine")
class FatalNativeFailure(Failure):
    """The engine died. Not sent on a clean shutdown."""


@kind("diagnostic", "tracker")
class InvariantProtocolViolation(Payload):
    """A report broke the order or held a bad value, and was ignored. `report` names the hook."""

    violation: Violation | None = None
    report: str | None = None
    index: int | None = None
