"""The node's view of the other workers, read straight from the board."""

import time
from collections.abc import Callable
from typing import Any

from inferpulse.events.catalogue import OUTCOME_KINDS
from inferpulse.events.event import Event
from inferpulse.events.state import Books
from inferpulse.node.engine import Load
from inferpulse.node.peers import Demand, PeerEngine, Peers, Worker
from inferpulse.runtime import Runtime
from inferpulse.workers.board import Board
from inferpulse.workers.seat import UNKNOWN, Seat, add_up


class BoardPeers(Peers):
    def __init__(self, runtime: Runtime, board: Board, nudge: Callable[[list[Seat]], None]) -> None:
        self._node = runtime.node
        self._board = board
        self._nudge = nudge
        runtime.bus.consume(["request_received"], self._count_arrival)
        runtime.bus.consume(OUTCOME_KINDS, self._count_outcome)
        runtime.node.availability.on_own_change = self.post_conditions

    def demand(self, waiting_since: float | None = None) -> Demand:
        active = queued = earlier = 0
        for seat in self._board.others():
            active += seat.active
            if waiting := seat.queued:
                queued += waiting
                earlier += waiting_since is None or seat.waiting_since < waiting_since
        return Demand(active, queued, earlier)

    def busy(self) -> bool:
        return any(seat.open for seat in self._board.others())

    def engines(self) -> list[PeerEngine]:
        return [
            PeerEngine(
                Load(_known(seat.running), _known(seat.waiting), _known(seat.kv_usage)),
                _known(seat.batch_slots),
                _known(seat.kv_capacity_tokens),
            )
            for seat in ([] if self._node.engine.shared else self._board.others())
        ]

    def books(self) -> Books:
        return add_up(self._board.used())

    def workers(self) -> list[Worker]:
        board, now = self._board, time.monotonic()
        return [
            Worker(seat.instance_id, seat.pid, seat.in_flight, board.is_hung(seat, now))
            for seat in board.taken().values()
            if seat is not board.own
        ]

    def requests_changed(self) -> None:
        node, own = self._node, self._board.own
        before = own.active + own.queued, own.waiting_since
        own.waiting_since = node.admission.waiting_since or 0
        own.active, own.queued = node.admission.active, node.admission.queued
        own.open = node.open_requests
        if node.drain.active and not own.open:
            self._nudge(self._board.others())
        elif node.admission.limited and (
            own.active + own.queued < before[0] or 0 < before[1] != own.waiting_since
        ):
            self._nudge([seat for seat in self._board.others() if seat.queued])

    def post_conditions(self) -> None:
        own, before = self._board.own, self._board.own.conditions
        own.set_conditions(self._node.availability.own_conditions)
        if own.conditions != before:
            self._nudge(self._board.others())

    def post_engine(self) -> None:
        engine, own = self._node.engine, self._board.own
        values = *engine.load(), engine.facts.batch_slots, engine.facts.kv_capacity_tokens
        own.running, own.waiting, own.kv_usage, own.batch_slots, own.kv_capacity_tokens = (
            UNKNOWN if value is None else value for value in values
        )

    def _count_arrival(self, event: Event) -> None:
        self._board.own.received += 1

    def _count_outcome(self, event: Event) -> None:
        self._board.own.count_ending(OUTCOME_KINDS[event.kind], event.data["reason"])


def _known(value: Any) -> Any:
    return None if value == UNKNOWN else value
