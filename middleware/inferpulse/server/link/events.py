"""Events that start in the server. The companion numbers and publishes them."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import asdict

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.schema.codes import Source
from inferpulse.schema.facts import Emitted
from inferpulse.schema.payload import Kind, Payload, check_declared
from inferpulse.server.link.link import Link

# It takes the kind's name, and the event's data.
Consumer = Callable[[str, dict[str, Any]], object]


class Events:
    def __init__(self, link: Link, clock: Clock, errors: InternalErrors) -> None:
        self._link = link
        self._now = clock.monotonic
        self._errors = errors
        self._consumers: dict[str, tuple[Consumer, ...]] = {}

    def consume(self, kinds: Iterable[str], consumer: Consumer) -> None:
        """For the few kinds that bear on a decision. It runs on the publisher's stack."""
        for name in kinds:
            self._consumers[name] = (*self._consumers.get(name, ()), consumer)

    def publish(
        self,
        payload: Payload,
        source: Source,
        request_id: str | None = None,
        at: float | None = None,
    ) -> None:
        if self._errors.strict:
            check_declared(payload, source)
        self.publish_data(payload.kind, asdict(payload), source, request_id, at)

    def publish_data(
        self,
        kind: Kind,
        data: dict[str, Any],
        source: Source,
        request_id: str | None = None,
        at: float | None = None,
    ) -> None:
        """`at` is a monotonic time."""
        at = self._now() if at is None else at
        self._link.send(Emitted(at, kind.name, msgspec.json.encode(data), source, request_id))
        for consume in self._consumers.get(kind.name, ()):
            try:
                consume(kind.name, data)
            except Exception as error:
                self._errors.record("reducer", error)
