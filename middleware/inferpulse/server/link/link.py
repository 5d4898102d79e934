"""Carries a worker's facts to its companion, and the companion's messages back.

Recording a fact appends it to a buffer, so nothing on a request's path waits for the companion.
A thread of ours sends the buffer every 25 ms. Waking a thread costs far more than sending, so while
the event loop has requests, its own timer sends the buffer to a companion process.

Until the app has started it is not known where the companion belongs, so it is a thread. If it
then becomes a process, that gets all the facts so far.
"""

import itertools
import math
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.schema.facts import Fact
from inferpulse.schema.messages import Batch, Command, Done, Hello, Saved, ToCompanion, ToServer
from inferpulse.server.link.fact_log import FactLog
from inferpulse.server.link.process import CompanionProcess

M = TypeVar("M", bound=ToServer)

FLUSH_S = 0.025
IDLE_S = 0.25
# Only a companion thread that is stuck, or far too slow, lets this many wait.
MAX_BUFFERED_FACTS = 500_000
# Before the app has started, the process may take this long. Then a lone worker uses the thread.
FIRST_START_S = 20.0
MAX_FAILED_STARTS = 3
EXIT_WAIT_S = 1.0


class ThreadCompanion(Protocol):
    def receive(self, message: ToCompanion) -> None: ...

    def hand_over(self) -> int:
        """It stops without a trace. Returns the `seq` of its last event."""


# It takes the function that sends to the server, and the folder of a companion that it replaces.
OpenThread = Callable[[Hello, Callable[[ToServer], None], Path | None], ThreadCompanion]


class Link:
    """Its methods are safe from any thread."""

    def __init__(self, hello: Hello, clock: Clock, errors: InternalErrors, open_thread: OpenThread):
        self.instance = hello.instance
        self._buffer: deque[Fact] = deque()
        self.record: Callable[[Fact], None] = self._buffer.append
        # Whoever records a fact that should not wait must then call `wake`.
        self.is_asleep = True
        self.process: CompanionProcess | None = None
        self._hello = hello
        self._clock = clock
        self._errors = errors
        self._open_thread = open_thread
        self._companion: ThreadCompanion | None = None
        # `None` once the companion is known to stay on a thread.
        self._log: FactLog | None = FactLog(errors.note)
        self._recorded = self._dropped = self._inline_users = 0
        self._flushing = threading.RLock()
        self._loop_sent_at = -math.inf
        self._inbox: deque[ToServer] = deque()
        self._outbox: deque[ToCompanion] = deque()
        self._handlers: dict[type, Callable[[Any], object]] = {
            Done: self._on_done,
            Saved: self._on_saved,
        }
        self._commands: dict[int, tuple[Command, threading.Event]] = {}
        self._numbers = itertools.count()
        self._is_busy: Callable[[], object] = bool
        self._late_since: Callable[[], float | None] = lambda: None
        self._on_change: list[Callable[[str | None], None]] = []
        self._on_fallback: Callable[[str], None] | None = None
        self._folder: Path | None = None
        self._is_placed = threading.Event()
        self._is_closed = self._is_in_a_hurry = False
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    @property
    def is_inline(self) -> bool:
        return self._inline_users > 0

    @property
    def is_used(self) -> bool:
        return self._thread is not None

    @property
    def is_answering(self) -> bool:
        return not self._is_closed and (self.process is None or self.process.is_answering)

    @property
    def lost_facts(self) -> int:
        """As far as the server knows. The companion counts them exactly."""
        counted = 0 if self.process is None else self.process.lost_facts
        return max(counted, self._log.lost if self._log and self.process else 0)

    def watch(self, is_busy: Callable[[], object], late_since: Callable[[], float | None]) -> None:
        """While `is_busy`, facts are sent with no call to `wake`."""
        self._is_busy, self._late_since = is_busy, late_since

    def handle(self, kind: type[M], handler: Callable[[M], object]) -> None:
        """It runs on the link's thread, and must not block."""
        self._handlers[kind] = handler

    def on_change(self, callback: Callable[[str | None], None]) -> None:
        """It is told why a companion process was lost, and with `None` that one answers again."""
        self._on_change.append(callback)

    def apply_inline(self) -> Callable[[], None]:
        """Until the result is called, a companion thread's work is done within each `record`.
        That is for tests and training jobs."""

        def change(by: int) -> None:
            self._inline_users += by
            self.record = self._record_inline if self.is_inline else self._buffer.append

        change(1)
        self.flush()
        return lambda: change(-1)

    def send(self, fact: Fact) -> None:
        """`record` and `wake`."""
        self.record(fact)
        if self.is_asleep:
            self.wake()

    def tell(self, message: ToCompanion) -> None:
        """It follows the facts so far, and is dropped if the companion is lost first."""
        self._outbox.append(message)
        self.wake()

    def command(self, name: Any, timeout: float, grace: float = 0.0) -> bool:
        """Blocks for at most `timeout` and `grace`. Returns whether it was carried out."""
        command, done = Command(next(self._numbers), name, timeout), threading.Event()
        self._is_in_a_hurry |= name in ("export", "finish")
        self._commands[command.number] = command, done
        self.tell(command)
        waited, timeout = 0.0, timeout + grace
        while not done.wait(min(IDLE_S, timeout - waited)) and not self._is_closed:
            waited += IDLE_S
            if waited >= timeout or (self.process is not None and self.process.failed_starts):
                break
        del self._commands[command.number]
        return done.is_set()

    def stay_on_thread(self) -> None:
        with self._flushing:
            self._log = None

    def move_to_process(
        self, folder: Path, hello: Hello, on_fallback: Callable[[str], None] | None
    ) -> None:
        """Blocks until the process answers, or is seen not to start. Only with `on_fallback` may
        a thread take its place."""
        with self._flushing:
            if self._companion is not None:
                hello.published_facts, hello.seq = self._recorded, self._companion.hand_over()
            self._companion, self._folder, self._on_fallback = None, folder, on_fallback
            self.process = process = CompanionProcess(folder, hello)
            self._hello = hello
        self.wake()
        if not self._is_placed.wait(FIRST_START_S) and on_fallback is not None:
            process.kill()
            self._is_placed.wait(EXIT_WAIT_S)

    def thread_companion(self) -> ThreadCompanion | None:
        """`None` if the companion is a process."""
        with self._flushing:
            if self._companion is None and self.process is None:
                self._companion = self._open_thread(self._hello, self._take_in(), self._folder)
            return self._companion

    def wake(self) -> None:
        if self._thread is None:
            self._start_thread()
        if self._thread is not None:
            self.is_asleep = False  # a busy loop can serve many requests before the thread runs
            with suppress(OSError):  # it has been woken already, or has ended
                self._waker.send(b".")

    def flush(self) -> bool:
        """Returns whether there were any facts."""
        with self._flushing:
            buffer = self._buffer
            if not buffer or self._is_closed:
                return False
            facts = [buffer.popleft() for _ in range(len(buffer))]
            self._recorded, self._dropped = self._recorded + self._dropped, 0
            batch = Batch(self._recorded, facts, self._clock.monotonic(), self._late_since())
            if self._log is not None:
                batch = self._log.add(batch)
            self._recorded += len(batch.facts)
            if self.process is None and (companion := self.thread_companion()) is not None:
                companion.receive(batch)
            return True

    def send_from_loop(self, now: float) -> None:
        """For a timer that fires every `FLUSH_S` or sooner, until `stop_sending_from_loop`.
        Whatever could make the loop wait is left to the link's thread."""
        is_due = self.process is not None and now - self._loop_sent_at > 0.8 * FLUSH_S
        if not (is_due and self._flushing.acquire(blocking=False)):
            return
        try:
            process, log = self.process, self._log
            channel = process.channel if process and process.pid else None
            if channel and log and not (channel.backlog or log.unsent):
                self._loop_sent_at = now
                if self.flush():
                    channel.send_frame(log.take())
        except Exception as error:
            self._errors.note("link", error)
        finally:
            self._flushing.release()

    def stop_sending_from_loop(self) -> None:
        if self._loop_sent_at != -math.inf:
            self._loop_sent_at = -math.inf
            self.wake()

    def tick(self, now: float) -> None:
        """From another thread than the link's, which may be stuck in the companion."""
        with suppress(IndexError):
            for _ in range(len(self._buffer) - MAX_BUFFERED_FACTS):
                self._buffer.popleft()
                self._dropped += 1

    def close(self, timeout: float) -> None:
        """Blocks while subscribers get their last events."""
        if self._thread is not None or self._companion is not None:
            self.command("leave", timeout)
        self._is_closed, self.record = True, _discard
        if self._thread is not None:
            self.wake()
            self._thread.join(2 * EXIT_WAIT_S)

    def _record_inline(self, fact: Fact) -> None:
        self._buffer.append(fact)
        if self.process is None:
            self.flush()

    def _take_in(self) -> Callable[[ToServer], None]:
        """By weak reference, so that an app which was never shut down can be freed."""
        reference = weakref.ref(self)

        def take_in(message: ToServer) -> None:
            if (link := reference()) is not None:
                link._inbox.append(message)
                link.wake()

        return take_in

    def _start_thread(self) -> None:
        with self._starting, suppress(RuntimeError, OSError):  # the next `wake` tries again
            if self._thread is None:
                self._waker, woken = socket.socketpair()
                self._waker.setblocking(False)
                weakref.finalize(self, self._waker.close).atexit = False
                arguments = weakref.ref(self), woken
                thread = threading.Thread(None, _run, "inferpulse-link", arguments, daemon=True)
                thread.start()
                self._thread = thread

    def _turn(self, has_mail: bool) -> float:
        """Returns how long to wait for the next."""
        process, had_facts = self.process, False
        try:
            if process is not None:
                self._read(process, has_mail)
            while self._inbox:
                message = self._inbox.popleft()
                if (handler := self._handlers.get(type(message))) is not None:
                    handler(message)
            asked = len(self._outbox)  # before the facts, which must come first
            had_facts = self.flush()
            self._send(asked)
        except Exception as error:
            self._errors.note("link", error)
        self.is_asleep = True
        is_pending = self._buffer or self._inbox or self._outbox or self._is_busy()
        if had_facts or is_pending or (process and (not process.pid or self._has_unsent())):
            self.is_asleep = False
        loop_sends = time.monotonic() - self._loop_sent_at < 2 * FLUSH_S
        return IDLE_S if self.is_asleep or loop_sends else FLUSH_S

    def _has_unsent(self) -> bool:
        return bool(self._log and self._log.unsent)

    def _send(self, asked: int) -> None:
        if (process := self.process) is None:
            for _ in range(asked):
                if (companion := self.thread_companion()) is not None:
                    companion.receive(self._outbox.popleft())
        elif (channel := process.channel) is not None and (log := self._log) is not None:
            with self._flushing:
                while log.unsent and not channel.backlog:
                    channel.send_frame(log.take())
            for _ in range(0 if log.unsent else asked):
                channel.send(self._outbox.popleft())
        elif not process.is_answering:
            self._outbox.clear()

    def _read(self, process: CompanionProcess, has_mail: bool) -> None:
        pid, failed_starts = process.pid, process.failed_starts
        messages = process.read(
            has_mail=has_mail, is_behind=self._has_unsent(), is_in_a_hurry=self._is_in_a_hurry
        )
        self._inbox += messages or ()
        if messages is not None and (pid, failed_starts) == (process.pid, process.failed_starts):
            return
        if process.pid is None:
            self._outbox.clear()
            self._outbox += (command for command, _ in list(self._commands.values()))
            with self._flushing:
                if self._log is not None:
                    self._log.rewind()
            most = MAX_FAILED_STARTS if self._is_placed.is_set() else 1
            if self._on_fallback is not None and process.failed_starts >= most:
                self._fall_back(process, self._on_fallback)
        self._is_placed.set()
        for notify in self._on_change:
            notify(process.problem)

    def _fall_back(self, process: CompanionProcess, say_so: Callable[[str], None]) -> None:
        process.close(EXIT_WAIT_S)
        with self._flushing:
            log, self._log, self.process = self._log, None, None
            companion = self.thread_companion()
            while companion is not None and log is not None and log.unsent:
                companion.receive(msgspec.msgpack.decode(log.take()[4:], type=Batch))
        say_so(process.problem or "")

    def _on_saved(self, saved: Saved) -> None:
        with self._flushing:
            if self._log is not None:
                self._log.forget(saved.facts)

    def _on_done(self, done: Done) -> None:
        if (waiting := self._commands.get(done.number)) is not None:
            waiting[1].set()


def _run(reference: weakref.ref[Link], woken: socket.socket) -> None:
    has_mail = False
    with woken:
        while (link := reference()) is not None and not link._is_closed:
            wait_s, poller = link._turn(has_mail), select.poll()
            poller.register(woken, select.POLLIN)
            if link.process is not None and link.process.channel is not None:
                poller.register(link.process.channel, select.POLLIN)
            del link
            ready = dict(poller.poll(wait_s * 1000))
            if ready.pop(woken.fileno(), None):
                woken.recv(4096)
            has_mail = bool(ready)
    if link is not None and link.process is not None:
        link.process.close(EXIT_WAIT_S)


def _discard(fact: Fact) -> None:
    pass
