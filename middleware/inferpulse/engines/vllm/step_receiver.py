"""Passes the engine cores' step reports on to the step logs. Runs in the API server."""

from collections import OrderedDict
from typing import Any

from inferpulse import Request
from inferpulse.engines import Engine, PeerRequest, StepLog

# Sequences that have been sent to an engine core and not yet dropped by it.
MAX_SENT = 65536


class StepReceiver:
    def __init__(self, engine: Engine, client_index: int) -> None:
        self._engine = engine
        self._client_index = client_index
        self._sent: OrderedDict[str, tuple[Request, float]] = OrderedDict()
        # By rank: the number of the report that must come next.
        self._expected: dict[int, int] = {}
        self._is_stopped = False

    def open_logs(self, ranks: list[int]) -> None:
        """Before any step, so that a request is not taken to wait for the only one that has run."""
        for rank in ranks:
            self._engine.step_log(rank)
            self._expected.setdefault(rank, 0)

    def note_sent(self, key: str, request: Request, at: float) -> None:
        self._sent[key] = request, at
        if len(self._sent) > MAX_SENT:
            self._sent.popitem(last=False)

    def stop(self) -> None:
        """No more reports will come, or none that can be trusted."""
        self._is_stopped = True
        for rank in self._expected:
            self._engine.step_log(rank).lose()
        self._sent.clear()

    def receive(self, rank: int, offset: float, number: int, reports: list[Any]) -> None:
        """`offset` turns the engine core's times into ours."""
        if self._is_stopped:
            return
        log = self._engine.step_log(rank)
        if number != self._expected.get(rank, 0):
            log.lose()
        self._expected[rank] = number + len(reports)
        for report in reports:
            match report:
                case float():
                    log.ended(report + offset)
                case "began", at, changes, blocked:
                    log.began(at + offset, changes, blocked)
                case "queued", *arrival:
                    self._queued(log, offset, *arrival)
                case "removed", key, at:
                    self._sent.pop(key, None)
                    log.removed(key, at + offset)
                case "snapshot", arrivals if log.is_lost:
                    log.restart([arrival[0] for arrival in arrivals])
                    for arrival in arrivals:
                        self._queued(log, offset, *arrival)
                case ("lost",):
                    log.lose()

    def _queued(
        self,
        log: StepLog,
        offset: float,
        key: str,
        arrived_at: float,
        client_index: int,
        prompt_tokens: int,
        label: list[Any] | None,
    ) -> None:
        """The engine core takes arrivals in between steps, so the wait began when it was sent."""
        request: Request | PeerRequest
        request, at = PeerRequest(), arrived_at + offset
        if client_index == self._client_index:
            request, at = self._sent.get(key, (Request(), at))
        elif label is not None:
            request_id, tenant, sent_at = label
            request, at = PeerRequest(request_id, tenant), min(sent_at, at)
        log.queued(key, request, at, prompt_tokens)
