"""Applies the reports of handles that are in other processes. It opens with the first of them."""

import itertools
import selectors
import shutil
import threading
from dataclasses import dataclass, field
from functools import partial
from os import getpid

import msgspec

from inferpulse.common.channel import Channel, accept, listen
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.common.node_folder import NodeFolder
from inferpulse.common.notices import Notices
from inferpulse.schema.catalogue import find_kind
from inferpulse.schema.facts import Emitted, Reported
from inferpulse.server.handles.protocol import (
    SOCKET_NAME,
    Address,
    CancelledFlags,
    Connected,
    Failed,
    Marked,
    Message,
    share_numbers,
)
from inferpulse.server.link.events import Events
from inferpulse.server.node.failures import FailureReporter
from inferpulse.server.requests import reports
from inferpulse.server.requests.open_requests import OpenRequests
from inferpulse.server.requests.state import RequestState, Verdict

_CLOSE_POLL_S = 0.5
_decode = msgspec.msgpack.Decoder(Message).decode


@dataclass(eq=False)
class _Sender:
    """A process that has connected."""

    channel: Channel
    # Shared with it: one number, the bytes that it has queued so far.
    bytes_queued: memoryview | None = None
    # The requests in flight that it has reported on.
    requests: set[RequestState] = field(default_factory=set)
    # For each request whose response has ended: the bytes that had been queued by then.
    awaited: dict[RequestState, int] = field(default_factory=dict)

    @property
    def bytes_held(self) -> int:
        return 0 if self.bytes_queued is None else self.bytes_queued[0] - self.channel.bytes_read


class HandleServer:
    def __init__(
        self,
        instance: str,
        events: Events,
        errors: InternalErrors,
        lock: threading.RLock,
        notices: Notices,
        requests: OpenRequests,
        failures: FailureReporter,
    ) -> None:
        self.events = events
        self.failures = failures
        self._instance = instance
        self._errors = errors
        self._lock = lock
        self._notices = notices
        self._requests = requests
        self._opening = threading.Lock()
        self._folder: NodeFolder | None = None
        self._is_closed = False
        self._counter = itertools.count(1)
        # Of those that are in flight and have been passed on.
        self._numbers: dict[RequestState, int] = {}
        self._senders: set[_Sender] = set()

    def register_remote(self, state: RequestState) -> Address | None:
        """`None` if it cannot be done."""
        try:
            folder = self._open()
        except (OSError, ValueError) as error:
            message = f"reports from other processes are lost: {error}"
            self._notices.warn("handles", message, "node")
            return None
        with self._lock:
            if (number := self._numbers.get(state)) is None:
                number = self._numbers[state] = next(self._counter)
                self._flag_if_abandoned(state)
                if state.outcome is None:
                    state.catch_up = partial(self._await_reports, state)
                else:
                    del self._numbers[state]
        return Address(str(folder.path), number, state.id, state.tenant)

    def close(self) -> None:
        self._is_closed = True
        if self._folder is not None:
            shutil.rmtree(self._folder.path, ignore_errors=True)

    def _open(self) -> NodeFolder:
        with self._opening:
            if self._folder is None:
                folder = NodeFolder(getpid(), f"handles-{self._instance}")
                self._flags = CancelledFlags(folder.path, create=True)
                self._listener = listen(str(folder.path / SOCKET_NAME))
                self._selector = selectors.DefaultSelector()
                self._selector.register(self._listener, selectors.EVENT_READ)
                self._requests.on_abandoned.append(self._flag_if_abandoned)
                self._requests.on_ended.append(self._on_ended)
                self._folder = folder
                threading.Thread(target=self._run, name="inferpulse-handles", daemon=True).start()
            return self._folder

    def _flag_if_abandoned(self, state: RequestState) -> None:
        if state.abandoned and (number := self._numbers.get(state)) is not None:
            self._flags.set(number)

    def _on_ended(self, state: RequestState, verdict: Verdict) -> None:
        self._flag_if_abandoned(state)
        if self._numbers.pop(state, None) is not None:
            for sender in self._senders:
                sender.requests.discard(state)
                sender.awaited.pop(state, None)

    def _await_reports(self, state: RequestState) -> bool:
        """A worker's answer travels by another way, and can overtake its reports. Returns whether
        some that were made before now have not yet arrived."""
        self._catch_up()
        behind = [sender for sender in self._senders if sender.bytes_held > 0]
        for sender in behind:
            sender.awaited[state] = sender.channel.bytes_read + sender.bytes_held
        return bool(behind)

    def _run(self) -> None:
        while not self._is_closed:
            if self._selector.select(_CLOSE_POLL_S):
                self._catch_up()
        with self._lock:
            for sender in list(self._senders):
                self._drop(sender)
            self._listener.close()
            self._selector.close()
        if self._folder is not None:
            self._folder.close()

    def _catch_up(self) -> None:
        """Applies what has arrived. Nothing here blocks, and the lock keeps the order."""
        with self._lock, self._errors.guard("handles"):
            if self._is_closed:
                return
            for channel in accept(self._listener):
                self._senders.add(sender := _Sender(channel))
                self._selector.register(channel, selectors.EVENT_READ, sender)
            for key, _events in self._selector.select(0):
                if (sender := key.data) is not None:
                    for message in sender.channel.read():
                        self._apply(sender, _decode(message))
                    if sender.channel.is_closed:
                        self._drop(sender)
                    else:
                        self._stop_awaiting(sender, sender.channel.bytes_read)

    def _drop(self, sender: _Sender) -> None:
        self._selector.unregister(sender.channel)
        sender.channel.close()
        self._senders.discard(sender)
        for state in list(sender.requests) if sender.bytes_held > 0 else ():
            self._requests.reports.apply(state, "reports_lost", ())
        self._stop_awaiting(sender, sender.channel.bytes_read + sender.bytes_held)

    def _stop_awaiting(self, sender: _Sender, up_to: int) -> None:
        for state in [state for state, wanted in sender.awaited.items() if wanted <= up_to]:
            sender.awaited.pop(state, None)
            if not any(state in other.awaited for other in self._senders):
                state.awaits_reports = False
                self._requests.end_if_over(state)

    def _apply(self, sender: _Sender, message: Message) -> None:
        if isinstance(message, Connected):
            assert self._folder is not None
            counter = self._folder.path / message.counter
            sender.bytes_queued = share_numbers(counter, 1, create=False)
            return counter.unlink()
        if (state := self._requests.by_id.get(message.request or "")) is not None:
            sender.requests.add(state)
        match message:
            case Failed():
                self.failures.request_failed(state, message.failure)
            case Reported(at, _, name, values) if state is not None:
                self._requests.reports.apply(state, name, values, at)
            case Marked() if state is not None:
                reports.mark(state, message.mark)
            case Emitted(at, kind, data, source, request_id) if state is not None:
                event = find_kind(kind), msgspec.json.decode(data)
                self.events.publish_data(*event, source, request_id, at)
        return None
