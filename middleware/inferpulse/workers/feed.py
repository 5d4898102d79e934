"""One reader's events from all the workers, as they come and go."""

import asyncio
import heapq
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter

from inferpulse.events.bus import Bus
from inferpulse.events.catalogue import find_kind
from inferpulse.events.event import Event
from inferpulse.events.feed import Feed, FeedOptions
from inferpulse.workers import rpc
from inferpulse.workers.membership import HEARTBEAT_S, Membership, is_unresponsive
from inferpulse.workers.peer_server import PeerServer
from inferpulse.workers.relay import EventBatch

# For the relays to read what is already in their sockets.
LAST_READ_S = 0.05


class MultiWorkerFeed(Feed):
    """A position names the node, and then how far the reader has come with each worker."""

    def __init__(
        self,
        bus: Bus,
        membership: Membership,
        server: PeerServer,
        name: str,
        options: FeedOptions,
        wake: Callable[[], object],
    ) -> None:
        super().__init__(bus, name, options, wake)
        self._membership = membership
        self._server = server
        self._wake = wake
        self._position: dict[str, int] = {}
        self._relays: dict[str, asyncio.Task[None]] = {}
        self._departed: list[str] = []
        # While opening: the replayed events from each worker that has answered.
        self._replayed: list[list[Event]] | None = []
        self._watcher: asyncio.Task[None] | None = None

    async def open(self) -> list[Event]:
        membership, options = self._membership, self._options
        self._bus.subscribe(self.subscription)
        await self._server.sync()
        rows = {row.instance_id: row for row in membership.table.taken().values()}
        resumed = dict(options.position or {})
        if resumed and resumed.pop(membership.node_id, None) is None:
            self._gaps.append("restarted")
            resumed = {}
        elif resumed.keys() - rows.keys():
            self._gaps.append("worker_gone")
        from_now = options.position is None and not options.replay
        self._position = {
            name: row.seq if from_now else resumed.get(name, 0) for name, row in rows.items()
        }
        quiet = {name for name, row in rows.items() if is_unresponsive(row)}
        if first_batch_in := [
            first for name, first in self._start_relays().items() if name not in quiet
        ]:
            await asyncio.wait(first_batch_in, timeout=rpc.TIMEOUT_S)
        self._watcher = asyncio.create_task(self._watch())
        replayed, self._replayed = self._replayed or [], None
        return list(heapq.merge(*replayed, key=attrgetter("time")))

    def id_after(self, event: Event) -> bytes:
        self._position[event.instance] = event.seq
        parts = (f"{name}-{seq}" for name, seq in self._position.items())
        return f"{self._membership.node_id}-0.{'.'.join(parts)}".encode()

    def take_gaps(self) -> list[str]:
        while self._departed and not self.subscription.fullness:
            self._position.pop(self._departed.pop(), None)
        return super().take_gaps()

    async def catch_up(self) -> None:
        await self._server.sync()
        await asyncio.sleep(LAST_READ_S)

    def close(self) -> None:
        super().close()
        for task in filter(None, (self._watcher, *self._relays.values())):
            task.cancel()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._start_relays()

    def _start_relays(self) -> dict[str, asyncio.Future[None]]:
        """For each new one, a future that is done once its first batch is in."""
        joined = {row.instance_id: n for n, row in self._membership.table.taken().items()}
        for name in [n for n, task in self._relays.items() if task.done() and n not in joined]:
            del self._relays[name]
        first_batch_in = {}
        for name in joined.keys() - self._relays.keys():
            first_batch_in[name] = asyncio.get_running_loop().create_future()
            self._relays[name] = asyncio.create_task(
                self._relay(name, joined[name], first_batch_in[name])
            )
        return first_batch_in

    async def _relay(
        self, instance: str, number: int, first_batch_in: asyncio.Future[None]
    ) -> None:
        table = self._membership.table
        row, after = table.used()[number], self._position.setdefault(instance, 0)
        follow = rpc.Follow(instance, after, self._options.only, row is table.own)
        complete = False
        while not complete and row.pid and row.instance_id == instance:
            with suppress(*rpc.PEER_ERRORS):
                async with rpc.connect(table.socket_of(number), follow) as connection:
                    while not complete:
                        batch: EventBatch = await connection.receive(EventBatch)
                        self._take(batch, is_first=not first_batch_in.done())
                        follow.after = batch.events[-1].seq if batch.events else follow.after
                        complete = batch.last
                        if not first_batch_in.done():
                            first_batch_in.set_result(None)
            if not complete:
                await asyncio.sleep(HEARTBEAT_S)
        if not complete:
            self._gaps.append("worker_gone")
        self._departed.append(instance)
        self._wake()

    def _take(self, batch: EventBatch, *, is_first: bool) -> None:
        subscription = self.subscription
        if batch.expired and "expired" not in self._gaps:
            self._gaps.append("expired")
            self._wake()
        if is_first and self._replayed is not None:
            self._replayed.append(batch.events)
            return
        subscription.count_upstream_losses(batch.lost)
        for event in batch.events:
            subscription.put(event, find_kind(event.kind))

    def _accepts(self, event: Event) -> bool:
        """The relays fill the subscription. It is on the bus only to have its losses reported."""
        return False
