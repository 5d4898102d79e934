"""One reader's events from all the workers, as they come and go."""

import asyncio
import heapq
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter

from inferpulse.events.bus import Bus
from inferpulse.events.catalogue import find_kind
from inferpulse.events.event import Event
from inferpulse.events.feed import Feed, Wish
from inferpulse.workers import calls
from inferpulse.workers.member import BEAT_S, Member, is_quiet
from inferpulse.workers.relay import Batch

# For the relays to read what is already in their sockets.
LAST_READ_S = 0.05


class NodeFeed(Feed):
    """A position names the node, and then how far the reader has come with each worker."""

    def __init__(
        self, bus: Bus, member: Member, name: str, wish: Wish, wake: Callable[[], object]
    ) -> None:
        super().__init__(bus, name, wish, wake)
        # The relays fill it. It is on the bus only so that its losses are reported.
        self.subscription.accepts = lambda event: False
        self._member = member
        self._wake = wake
        self._position: dict[str, int] = {}
        self._relays: dict[str, asyncio.Task[None]] = {}
        self._departed: list[str] = []
        # While opening: the past, from each worker that has answered.
        self._kept: list[list[Event]] | None = []
        self._watcher: asyncio.Task[None] | None = None

    async def open(self) -> list[Event]:
        member, wish = self._member, self._wish
        self._bus.attach(self.subscription)
        await member.sync()
        seats = {seat.instance_id: seat for seat in member.board.taken().values()}
        resumed = dict(wish.position or {})
        if resumed and resumed.pop(member.node_id, None) is None:
            self._gaps.append("restarted")
            resumed = {}
        elif resumed.keys() - seats.keys():
            self._gaps.append("worker_gone")
        from_now = wish.position is None and not wish.replay
        self._position = {
            name: seat.seq if from_now else resumed.get(name, 0) for name, seat in seats.items()
        }
        quiet = {name for name, seat in seats.items() if is_quiet(seat)}
        if begun := [first for name, first in self._start_relays().items() if name not in quiet]:
            await asyncio.wait(begun, timeout=calls.TIMEOUT_S)
        self._watcher = asyncio.create_task(self._watch())
        kept, self._kept = self._kept or [], None
        return list(heapq.merge(*kept, key=attrgetter("time")))

    def id_after(self, event: Event) -> bytes:
        self._position[event.instance] = event.seq
        parts = (f"{name}-{seq}" for name, seq in self._position.items())
        return f"{self._member.node_id}-0.{'.'.join(parts)}".encode()

    def take_gaps(self) -> list[str]:
        while self._departed and not self.subscription.fullness:
            self._position.pop(self._departed.pop(), None)
        return super().take_gaps()

    async def catch_up(self) -> None:
        await self._member.sync()
        await asyncio.sleep(LAST_READ_S)

    def close(self) -> None:
        super().close()
        for task in filter(None, (self._watcher, *self._relays.values())):
            task.cancel()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(BEAT_S)
            self._start_relays()

    def _start_relays(self) -> dict[str, asyncio.Future[None]]:
        """For each new one, a future that is done once its first batch is in."""
        seated = {seat.instance_id: n for n, seat in self._member.board.taken().items()}
        for name in [n for n, task in self._relays.items() if task.done() and n not in seated]:
            del self._relays[name]
        begun = {}
        for name in seated.keys() - self._relays.keys():
            begun[name] = asyncio.get_running_loop().create_future()
            self._relays[name] = asyncio.create_task(self._relay(name, seated[name], begun[name]))
        return begun

    async def _relay(self, instance: str, number: int, begun: asyncio.Future[None]) -> None:
        board = self._member.board
        seat, after = board.used()[number], self._position.setdefault(instance, 0)
        follow = calls.Follow(instance, after, self._wish.only, seat is board.own)
        whole = False
        while not whole and seat.pid and seat.instance_id == instance:
            with suppress(*calls.NO_ANSWER):
                async with calls.dial(board.socket_of(number), follow) as line:
                    while not whole:
                        batch: Batch = await line.receive(Batch)
                        self._take(batch, is_first=not begun.done())
                        follow.after = batch.events[-1].seq if batch.events else follow.after
                        whole = batch.last
                        if not begun.done():
                            begun.set_result(None)
            if not whole:
                await asyncio.sleep(BEAT_S)
        if not whole:
            self._gaps.append("worker_gone")
        self._departed.append(instance)
        self._wake()

    def _take(self, batch: Batch, *, is_first: bool) -> None:
        subscription = self.subscription
        if batch.forgotten and "expired" not in self._gaps:
            self._gaps.append("expired")
            self._wake()
        if is_first and self._kept is not None:
            self._kept.append(batch.events)
            return
        with self._bus.lock:
            subscription.lost += batch.lost
            for event in batch.events:
                subscription.put(event, find_kind(event.kind))
