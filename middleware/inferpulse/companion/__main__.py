"""The companion's own process. A worker starts it, and it ends once its last worker has."""

import gc
import os
import pickle
import selectors
import shutil
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from inferpulse.common.channel import Channel, accept
from inferpulse.common.clock import Clock
from inferpulse.common.processes import is_running
from inferpulse.companion import snapshot
from inferpulse.companion.companion import Companion
from inferpulse.companion.session import Session
from inferpulse.config import Config
from inferpulse.schema import messages
from inferpulse.schema.facts import Fact, Ticked
from inferpulse.schema.messages import Hello, ToCompanion, ToServer

NICENESS = 5
ALIVE_EVERY_S = 0.25
# Until then a worker keeps its facts.
SNAPSHOT_EVERY_S = 20.0
SNAPSHOT_EVERY_BYTES = 4 * 1024 * 1024
# For the first worker to connect.
CONNECT_WAIT_S = 5.0
# A worker that reads nothing is hung. Past this, it gets only what it has asked for.
MAX_BACKLOG_BYTES = 8 * 1024 * 1024
_UNASKED = (messages.Alive, messages.StepModels, messages.ForApp, messages.Logged)

_decode = msgspec.msgpack.Decoder(ToCompanion).decode


@dataclass(eq=False)
class _Connection:
    channel: Channel
    session: Session | None = None
    published: snapshot.PublishedFacts | None = None
    # Of the last event that its thread had published, until its facts from then are applied.
    seq: int = 0

    def send(self, message: ToServer) -> None:
        if len(self.channel.backlog) < MAX_BACKLOG_BYTES or not isinstance(message, _UNASKED):
            self.channel.send(message)


class Process:
    def __init__(self, folder: Path, listener: socket.socket) -> None:
        self._folder = folder
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._connections: set[_Connection] = set()
        self._companion: Companion | None = None
        self._is_lone = False
        self._started_at = self._saved_at = time.monotonic()
        self._alive_at = 0.0
        self._unsaved_bytes = 0

    def run(self) -> None:
        while self._is_needed():
            for key, _ in self._selector.select(ALIVE_EVERY_S):
                if key.data is not None:
                    self._read(key.data)
                else:
                    self._accept()
            if (now := time.monotonic()) - self._alive_at >= ALIVE_EVERY_S:
                self._alive_at = now
                self._tick(now)
            if self._companion is not None and self._companion.faults.have_changed:
                self._save(self._companion)
        self._listener.close()
        if (companion := self._companion) is None:
            return
        companion.finish(companion.config.export.export_timeout)
        if self._is_lone:
            shutil.rmtree(self._folder, ignore_errors=True)
        else:  # the server may start other workers
            self._save(companion)

    def _is_needed(self) -> bool:
        if self._companion is None:
            return bool(self._connections) or time.monotonic() - self._started_at < CONNECT_WAIT_S
        return bool(self._companion.workers.by_instance)

    def _accept(self) -> None:
        for channel in accept(self._listener):
            self._connections.add(connection := _Connection(channel))
            self._selector.register(channel, selectors.EVENT_READ, connection)

    def _read(self, connection: _Connection) -> None:
        for content in connection.channel.read():
            self._unsaved_bytes += len(content)
            try:
                self._take(connection, content)
            except Exception as error:
                if self._companion is None:
                    raise
                self._companion.errors.note("companion", error)
        if connection.channel.is_closed:
            self._drop(connection)

    def _take(self, connection: _Connection, content: bytes) -> None:
        try:
            message = _decode(content)
        except msgspec.ValidationError as error:
            message = _without_bad_facts(content)
            if self._companion is not None:
                self._companion.errors.note("facts", error)
        if isinstance(message, Hello):
            return self._greet(connection, message)
        if (session := connection.session) is None:
            return None
        published_before = session.published_facts
        if isinstance(message, messages.Batch) and message.first >= published_before:
            session.companion.bus.skip_to(connection.seq)
        session.receive(message)
        if session.published_facts > published_before and connection.published is not None:
            connection.published.write(session.published_facts)
        return None

    def _greet(self, connection: _Connection, hello: Hello) -> None:
        if self._companion is None:
            fields_set, values = pickle.loads(hello.config)
            config = Config.model_construct(fields_set, **values)
            self._companion = Companion(config, Clock(), hello, "process", self._folder)
            self._is_lone = hello.node_id == hello.instance
        if self._companion.is_finished:  # it will start another, once this one has ended
            return
        with suppress(OSError):
            connection.published = snapshot.PublishedFacts(self._folder, hello.instance)
            hello.published_facts = max(hello.published_facts, connection.published.read())
        connection.seq = hello.seq
        connection.session = self._companion.connect(hello, connection.send)
        connection.send(messages.Alive(os.getpid(), self._companion.workers.lost_facts))

    def _drop(self, connection: _Connection) -> None:
        self._connections.remove(connection)
        self._selector.unregister(connection.channel)
        connection.channel.close()
        if connection.published is not None:
            connection.published.remove()
        if (session := connection.session) is not None:
            session.companion.disconnect(session.worker)

    def _tick(self, now: float) -> None:
        if (companion := self._companion) is None:
            return
        for session in list(companion.sessions.values()):
            session.send(messages.Alive(os.getpid(), companion.workers.lost_facts))
        for worker in companion.workers.all():
            if worker.instance not in companion.sessions and not is_running(worker.pid):
                companion.disconnect(worker)
        is_due = now - self._saved_at >= SNAPSHOT_EVERY_S
        if is_due or self._unsaved_bytes >= SNAPSHOT_EVERY_BYTES:
            self._save(companion)

    def _save(self, companion: Companion) -> None:
        self._saved_at, self._unsaved_bytes = time.monotonic(), 0
        try:
            snapshot.save(companion, self._folder)
        except OSError as error:
            message = f"the companion cannot save its totals for a replacement: {error}"
            return companion.notices.warn("snapshot", message, "node")
        except Exception as error:
            return companion.errors.note("snapshot", error)
        companion.notices.clear("snapshot", "node")
        for session in list(companion.sessions.values()):
            session.send(messages.Saved(session.worker.applied))
        return None


def _without_bad_facts(content: bytes) -> messages.Batch:
    """An adapter may report a value of the wrong type. That must not cost the other facts."""
    _, first, raw_facts, at, late_since = msgspec.msgpack.decode(
        content, type=tuple[str, int, list[msgspec.Raw], float, float | None]
    )
    kept: list[Fact] = []
    for raw in raw_facts:
        try:
            kept.append(msgspec.msgpack.decode(raw, type=Fact))
        except msgspec.ValidationError:
            kept.append(Ticked(at))  # facts are numbered
    return messages.Batch(first, kept, at, late_since)


def main() -> None:
    """The arguments are the node's folder, and the descriptors of its socket and its lock."""
    with suppress(OSError):
        os.nice(NICENESS)  # before any thread starts, since each has its own
    gc.freeze()
    listener = socket.socket(fileno=int(sys.argv[2]))
    listener.setblocking(False)
    Process(Path(sys.argv[1]), listener).run()
    os._exit(0)  # a thread may be stuck in the disk or the driver


if __name__ == "__main__":
    main()
