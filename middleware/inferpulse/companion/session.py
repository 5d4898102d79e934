"""One worker's connection to the companion: its messages, its subscribers and its queries."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from inferpulse.companion.api.queries import OpenQueries
from inferpulse.companion.events.subscription import Subscription
from inferpulse.companion.workers import Worker
from inferpulse.schema import messages
from inferpulse.schema.event import Event, Filter
from inferpulse.schema.messages import ToCompanion, ToServer

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion

# Every worker's subscribers get these, whichever worker's fact led to them.
_NODE_WIDE_KINDS = ("degraded_operation_entered", "degraded_operation_exited")


class Session:
    def __init__(
        self,
        companion: "Companion",
        worker: Worker,
        send: Callable[[ToServer], None],
        published_facts: int,
    ) -> None:
        """`send` must not block. An earlier companion has published the first facts' events."""
        self.companion = companion
        self.worker = worker
        self.send = send
        self.published_facts = published_facts
        # When the oldest `Flush` that has no answer was sent.
        self.unanswered_since: float | None = None
        self.queries = OpenQueries(companion, self)
        self._flushes: dict[int, Future[None]] = {}
        self._flushes_sent = 0
        self._subscriptions: dict[str, Subscription] = {}
        # The subscribers that are still at work on their last events.
        self._busy: set[str] = set()

    def receive(self, message: ToCompanion) -> None:
        """From one thread at a time."""
        companion = self.companion
        match message:
            case messages.Batch():
                is_replay = message.first < self.published_facts
                companion.facts.apply(self.worker, message, is_replay=is_replay)
                self.published_facts = max(self.published_facts, self.worker.applied)
                companion.open_if_serving()
            case messages.Flushed(number):
                self._on_flushed(number)
            case messages.Delivered(name):
                with companion.lock:
                    self._busy.discard(name)
                    self._deliver(name)
            case messages.Command():
                self.worker.has_finished |= message.name in ("finish", "leave")
                self._start_command(message)
            case _:
                self.queries.receive(message)

    def ask_to_flush(self, *, with_responses: bool) -> Future[None]:
        """It is done once all that the worker has recorded until now has been applied."""
        with self.companion.lock:
            self._flushes_sent = number = self._flushes_sent + 1
            self._flushes[number] = done = Future[None]()
            self.unanswered_since = self.unanswered_since or time.monotonic()
        self.send(messages.Flush(number, with_responses))
        return done

    def update_subscribers(self) -> None:
        """The caller holds the companion's lock."""
        wanted = self.worker.subscribers
        for name in self._subscriptions.keys() - wanted.keys():
            self._subscriptions.pop(name).close()
            self._busy.discard(name)
        for name in wanted.keys() - self._subscriptions.keys():
            accepts = partial(self._is_for_subscriber, wanted[name])
            self._subscriptions[name] = Subscription(name, partial(self._deliver, name), accepts)
            self.companion.bus.subscribe(self._subscriptions[name])

    def hand_over(self) -> int:
        self._deliver_rest()
        self.companion.abandon()
        return self.companion.bus.seq

    def close(self) -> None:
        self.queries.cancel_all()
        with self.companion.lock:
            for subscription in self._subscriptions.values():
                subscription.close()
        self._on_flushed(self._flushes_sent)

    def _on_flushed(self, number: int) -> None:
        with self.companion.lock:
            answered = [self._flushes.pop(one) for one in list(self._flushes) if one <= number]
            self.unanswered_since = time.monotonic() if self._flushes else None
        for done in answered:
            if done.set_running_or_notify_cancel():
                done.set_result(None)

    def _is_for_subscriber(self, only: Filter, event: Event) -> bool:
        """A subscriber gets its own worker's events, and the node's."""
        source = self.companion.facts.source
        if not only.accepts(event):
            return False
        if event.request_id is not None:
            return event.request_id.endswith(self.worker.instance)
        if source is None or source is self.worker:
            return True
        is_shared = source.context.engine_id == self.worker.context.engine_id
        is_node_wide = event.family == "node" or event.kind in _NODE_WIDE_KINDS
        return is_node_wide or (is_shared and event.source == "engine")

    def _deliver(self, name: str) -> None:
        subscription = self._subscriptions.get(name)
        if subscription is not None and name not in self._busy and (events := subscription.take()):
            self._busy.add(name)
            self.send(messages.Events(name, events))

    def _deliver_rest(self) -> None:
        with self.companion.lock:
            for name, subscription in self._subscriptions.items():
                while events := subscription.take():
                    self.send(messages.Events(name, events))

    def _start_command(self, command: messages.Command) -> None:
        thread = threading.Thread(None, self._run_command, "inferpulse-command", [command])
        thread.daemon = True
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting
            self._run_command(command)

    def _run_command(self, command: messages.Command) -> None:
        companion = self.companion
        try:
            match command.name:
                case "open":
                    companion.wait_for_incidents()
                case "read_devices":
                    companion.hardware.read_host()
                    companion.hardware.gpus.first_round.wait(command.timeout)
                case "export":
                    companion.exporters.build_now()
                case "finish":
                    companion.finish(command.timeout)
                case "leave":
                    self._deliver_rest()
                    companion.stop_if_unused()
        except Exception as error:
            companion.errors.note("shutdown", error)
        self.send(messages.Done(command.number))
