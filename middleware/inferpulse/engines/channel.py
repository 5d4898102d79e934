"""How updates travel from each scheduler to each server, where the engine's outputs cannot carry
them. SGLang sends none while a request waits or prefills, and a Rust front end keeps its own.

A scheduler listens under its run's id and the first free number, so a server finds them all.
"""

import hashlib
import itertools
import select
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from inferpulse.common.channel import Channel, accept, encode, frame, listen
from inferpulse.engines.startup import StartupEvent
from inferpulse.engines.updates import Update, decode_update
from inferpulse.schema.runs import Launch

PROTOCOL = 6
CONNECT_TIMEOUT_S = 10.0
# What a worker has not read waits in the scheduler. Past this, it is lost.
MAX_BACKLOG_BYTES = 8 * 1024 * 1024


class Description(msgspec.Struct):
    """What a server cannot read from the engine's settings, if the engine is in other processes."""

    # The arguments of `Engine.describe`.
    facts: dict[str, Any]
    advice: dict[Any, str]
    models: list[str]
    # As in `CUDA_VISIBLE_DEVICES`: those of this scheduler and of the ones before it, less each
    # `Hello.device`.
    devices: list[str] | None
    devices_are_certain: bool
    # The number of GPUs of one scheduler, on all hosts. `None` if all are on this one.
    world_size: int | None
    launch: Launch
    rank: int = 0


class Hello(msgspec.Struct):
    """A scheduler's first message."""

    protocol: int = PROTOCOL
    missing: list[str] = []
    startup: list[StartupEvent] = []
    # As in `CUDA_VISIBLE_DEVICES`; `None` if it does not run on such a GPU.
    device: str | None = None
    # One rank of each data-parallel group does.
    reports_steps: bool = False
    reports_cache: bool = False
    page_size: int = 1
    kv_tokens: int = 0
    batch_slots: int = 0
    step_tokens: int = 0
    description: Description | None = None


def _addresses(run: str, first: int = 0) -> Iterator[str]:
    """Any user can list them, so they do not show the run's id."""
    digest = hashlib.blake2b(run.encode(), digest_size=12).hexdigest()
    return (f"\0inferpulse-scheduler-{digest}-{number}" for number in itertools.count(first))


class Publisher:
    """A scheduler's end. Any thread may send, and sending never blocks."""

    def __init__(self, hello: Hello) -> None:
        # Set when a worker has joined or has lost updates. The caller clears it.
        self.needs_snapshot = False
        self._hello = hello
        self._channels: list[Channel] = []
        # Those whose worker has to be told that it has lost some.
        self._behind: set[Channel] = set()
        self._steps_sent = 0
        self._lock = threading.Lock()
        self._has_reader = threading.Event()

    def listen(self, run: str) -> None:
        for address in itertools.islice(_addresses(run), 1024):
            with suppress(OSError):
                arguments, name = [listen(address)], "inferpulse-listener"
                threading.Thread(None, self._accept, name, arguments, daemon=True).start()
                return

    def wait_for_reader(self) -> None:
        """Before the engine serves, so that its first requests are recorded too."""
        self._has_reader.wait(CONNECT_TIMEOUT_S)

    def send(self, update: Update, steps: Sequence[object] = ()) -> None:
        """`steps` are reports for the step log."""
        if steps and self._channels:
            update.steps, update.steps_before = encode(steps), self._steps_sent
            self._steps_sent += len(steps)
        data = frame(update)
        with self._lock:
            self._send_to_each(data)

    def _send_to_each(self, data: bytes) -> None:
        for channel in self._channels.copy():
            if channel.is_broken:
                self._channels.remove(channel)
                channel.close()
            elif len(channel.backlog) >= MAX_BACKLOG_BYTES:
                self._behind.add(channel)
            else:
                if channel in self._behind:
                    self._behind.remove(channel)
                    self.needs_snapshot = True
                    channel.send(Update([("lost", None, 0.0)]))
                channel.send_frame(data)

    def _accept(self, listener: socket.socket) -> None:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while poller.poll():
            with suppress(OSError):
                for channel in accept(listener):
                    channel.send(self._hello)
                    self._channels.append(channel)
                    self.needs_snapshot = True
                    self._has_reader.set()


class Subscription:
    """A server's end, to one scheduler."""

    def __init__(self, channel: Channel) -> None:
        """Blocks until the scheduler has answered."""
        self.channel, poller = channel, select.poll()
        poller.register(channel, select.POLLIN)
        while not (messages := channel.read()):
            if channel.is_closed or not poller.poll(CONNECT_TIMEOUT_S * 1000):
                raise TimeoutError("a scheduler did not answer")
        self.hello = msgspec.msgpack.decode(messages[0], type=Hello)
        self._early = messages[1:]

    def read(self) -> list[Update]:
        """Those that have arrived, up to a limit."""
        messages, self._early = self._early + self.channel.read(), []
        return list(map(decode_update, messages))


def subscribe(run: str, first: int = 0) -> list[Subscription]:
    """To every scheduler on this host that has the plugin, less the `first` ones. Blocks."""
    found = []
    for address in _addresses(run, first):
        try:
            channel = Channel.connect(address)
        except OSError:
            break
        found.append(Subscription(channel))
    return found
