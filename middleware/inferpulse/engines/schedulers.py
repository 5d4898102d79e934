"""A server's connections to the schedulers, read on its event loop."""

import asyncio
import contextvars
from collections.abc import Callable, Mapping

from inferpulse.engines import Diagnosis, Engine
from inferpulse.engines.bindings import Bindings
from inferpulse.engines.channel import Subscription
from inferpulse.engines.loads import LoadReporter
from inferpulse.engines.receiver import Handler, UpdateReceiver
from inferpulse.engines.updates import CoreLoad, Update

READ_EVERY_S = 0.025
# A scheduler may write as fast as we read.
_MAX_READS_AT_ONCE = 32
# Without the hooks that follow requests, only these matter.
_VITAL_EVENTS = ("dead", "broken", "stopping")


class Schedulers:
    def __init__(
        self,
        engine: Engine,
        subscriptions: list[Subscription],
        on_broken: Callable[[str], None],
        on_gone: Callable[[Diagnosis | None], None],
    ) -> None:
        # A scheduler has said that it ends on purpose.
        self.is_stopping = False
        self.loads = LoadReporter(engine)
        self._engine = engine
        self._subscriptions = subscriptions
        self._on_broken = on_broken
        self._on_gone = on_gone
        self._loop = loop = asyncio.get_running_loop()
        # Those that are followed, with the rank of each.
        self._ranks: dict[Subscription, int] = {}
        # The ranks that have given their GPU memory up, as between two rounds of training.
        self._released: dict[int, bool] = {}
        handlers: dict[str, Handler] = {
            "broken": lambda rank, at, target: on_broken(target),
            "released": lambda rank, at, released: self._released.update({rank: released}),
            "stopping": lambda rank, at: setattr(self, "is_stopping", True),
        }
        self.receiver = UpdateReceiver(
            engine, self.loads, lambda found: loop.call_soon(on_gone, found), handlers
        )

    def start_reading(self, is_urgent: Callable[[], bool] = lambda: True) -> None:
        """While it is not urgent, a busy scheduler is read on a timer. Its messages then wake
        nobody, which costs both processes less."""
        self._is_urgent = is_urgent
        for one in self._subscriptions:
            contextvars.Context().run(self._watch, one)

    @property
    def any_released(self) -> bool:
        return any(self._released.copy().values())

    def follow(
        self, bindings: Bindings, handlers: Mapping[str, Handler], *, is_shared: bool
    ) -> None:
        """Without this, only their deaths are heard of."""
        reporting = [one for one in self._subscriptions if one.hello.reports_steps]
        self._ranks = {one: rank for rank, one in enumerate(reporting)}
        self.receiver.follow(bindings, handlers)
        for one, rank in self._ranks.items():
            self.receiver.log_steps(rank, with_cache=one.hello.reports_cache)
            if not is_shared:  # nothing has been sent yet
                self.loads.report(CoreLoad(0, 0, 0.0), rank=rank, durations=())

    def stop_following(self) -> None:
        self._ranks = {}
        self._released.clear()
        self.receiver.stop_following()
        self.loads.keep_only(())

    def catch_up(self) -> None:
        """Applies the updates that have arrived."""
        for subscription in self._ranks:
            self._read_all(subscription)

    def _watch(self, subscription: Subscription) -> None:
        self._loop.add_reader(subscription.channel.fileno(), self._on_readable, subscription)

    def _on_readable(self, subscription: Subscription) -> None:
        if self._read(subscription) and not self._is_urgent():
            self._loop.remove_reader(subscription.channel.fileno())
            self._loop.call_later(READ_EVERY_S, self._on_timer, subscription, 0)

    def _on_timer(self, subscription: Subscription, read_before: int) -> None:
        self._read_all(subscription)
        if (channel := subscription.channel).is_closed:
            return
        if channel.bytes_read > read_before and not self._is_urgent():
            self._loop.call_later(READ_EVERY_S, self._on_timer, subscription, channel.bytes_read)
        else:
            self._watch(subscription)

    def _read_all(self, subscription: Subscription) -> None:
        for _ in range(_MAX_READS_AT_ONCE):
            if not self._read(subscription):
                break

    def _read(self, subscription: Subscription) -> bool:
        """Returns whether anything had arrived."""
        channel, read_before = subscription.channel, subscription.channel.bytes_read
        if channel.is_closed:
            return False
        try:
            for update in subscription.read():
                if (rank := self._ranks.get(subscription)) is None:
                    update = Update([one for one in update.events if one[0] in _VITAL_EVENTS])
                self.receiver.receive(rank or 0, update)
        except Exception as error:
            self._engine.hook_failed(error)
            self._on_broken("scheduler reports")
        if channel.is_closed:
            self._loop.remove_reader(channel.fileno())
            self._loop.call_soon(self._on_gone, None)
        return channel.bytes_read > read_before
