"""`Pulse`: what a user holds. It carries only settings and callbacks until it is first used."""

# A companion on a thread may start at exit, when Python no longer lets this be imported.
import concurrent.futures.thread  # noqa: F401
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferpulse.common.clock import Clock
from inferpulse.common.origins import Origin, Origins
from inferpulse.config import Config
from inferpulse.engines.engine import Engine
from inferpulse.parsing.values import parse_positive_duration
from inferpulse.schema.catalogue import check_emitted, find_kind
from inferpulse.schema.event import Event, Filter
from inferpulse.schema.messages import Hello, ToServer
from inferpulse.server.http.tenant_source import first_tenants
from inferpulse.server.node.checks import Check
from inferpulse.server.runtime import Runtime

if TYPE_CHECKING:
    from inferpulse.companion.session import Session

MAX_SUBSCRIBERS = 32
MAX_CHECKS = 32

_origins: "Origins[Pulse]" = Origins()


class Pulse:
    """Get one from `instrument(app)` or `Middleware.pulse`. It can be pickled and forked: each
    process starts afresh, with the same settings, subscribers and checks. Copies that are
    unpickled in another process are one object there."""

    def __init__(self, config: Config | None = None, *, clock: Clock | None = None) -> None:
        self.config = Config() if config is None else config
        first_tenants(self.config)  # a bad file stops start-up, as a bad setting does
        self._clock = clock
        self._origin = _origins.add(self)
        self._start_empty()

    def emit(self, kind: str, /, **data: Any) -> None:
        """Publish a `custom.*` event, or any catalogue kind but `request_received`, the request
        outcomes and `node_*`. Raises `ValueError` for an unknown kind or bad data."""
        self._get_runtime().events.publish_data(*check_emitted(kind, data), "hook")

    def subscribe(
        self, fn: Callable[[Event], object], kinds: str | Iterable[str] | None = None
    ) -> Callable[[], None]:
        """Call `fn` with each later event, in order, and return the function that stops that.

        `fn` runs on a thread of its own, or on the server's event loop if it is async. If it
        falls behind it loses events, and `events_dropped_by_class` says how many.
        """
        if not callable(fn):
            raise TypeError(f"A subscriber must be callable, not {type(fn).__name__}.")
        names = [kinds] if isinstance(kinds, str) else kinds or ()
        only = Filter(kinds=frozenset(find_kind(name).name for name in names))
        with self._lock:
            if len(self._subscribers) >= MAX_SUBSCRIBERS:
                raise ValueError(f"There are already {MAX_SUBSCRIBERS} subscribers, the limit.")
            label = getattr(fn, "__name__", type(fn).__name__)
            candidates = (f"{label}#{number}" for number in itertools.count(1))
            name = next(name for name in candidates if name not in self._subscribers)
            self._subscribers[name] = subscriber = (fn, only)
            if self._runtime is not None and self._runtime.pid == os.getpid():
                self._runtime.subscribers.add(name, fn, only)

        def unsubscribe() -> None:
            with self._lock:
                if self._subscribers.get(name) is subscriber:
                    del self._subscribers[name]
                    if self._runtime is not None and self._runtime.pid == os.getpid():
                        self._runtime.subscribers.remove(name)

        return unsubscribe

    def add_check(
        self, name: str, fn: Callable[[], object], *, interval: float = 1.0, timeout: float = 5.0
    ) -> None:
        """Join `fn`, sync or async, to readiness. It fails by raising, by taking longer than
        `timeout`, or by returning something false other than `None`."""
        if not callable(fn):
            raise TypeError(f"Check {name!r} must be callable, not {type(fn).__name__}.")
        if not name or name in self._checks:
            raise ValueError(f"A check needs a name of its own; {name!r} is empty or taken.")
        if len(self._checks) >= MAX_CHECKS:
            raise ValueError(f"There are already {MAX_CHECKS} checks, the limit.")
        try:
            times = parse_positive_duration(interval), parse_positive_duration(timeout)
        except ValueError as error:
            raise ValueError(f"Bad interval or timeout for check {name!r}: {error}.") from None
        self._checks[name] = Check(name, fn, *times)

    def check_health(self) -> None:
        """Raise `RuntimeError`, with the reasons, when `/health/live` would answer 503. It is for
        supervisors that restart what fails, as Ray Serve does, and it does not block."""
        runtime = self._runtime
        if runtime is None or runtime.pid != os.getpid():
            return
        runtime.node.note_probe()
        health = runtime.availability.health
        if not health.live:
            raise RuntimeError(f"This node needs a restart: {', '.join(health.reasons)}.")

    def _start_empty(self) -> None:
        self.engine = Engine(self._get_runtime)
        self._subscribers: dict[str, tuple[Callable[[Event], object], Filter]] = {}
        self._checks: dict[str, Check] = {}
        self._forget_process()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self._origin, _origins.process), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        per_process = ("engine", "_runtime", "_lock")
        state = {name: value for name, value in vars(self).items() if name not in per_process}
        return {**state, "_facts": self.engine._facts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs once for each copy. They may have been taken at different times, so they add up."""
        if (runtime := self._runtime) is not None and runtime.pid == os.getpid():
            if runtime.loop is not None:
                return  # it is serving, and a late copy must not disturb that
            self._close_runtime(runtime, 0)  # made by an import here, perhaps with other settings
        state = dict(state)
        self.engine._facts.update(state.pop("_facts"))
        self._subscribers = {**state.pop("_subscribers"), **self._subscribers}
        self._checks = {**state.pop("_checks"), **self._checks}
        vars(self).update(state)

    def _forget_process(self) -> None:
        self._runtime: Runtime | None = None
        self._lock = threading.RLock()

    def _get_runtime(self) -> Runtime:
        runtime = self._runtime
        if runtime is not None and runtime.pid == os.getpid():
            return runtime
        if runtime is not None:
            self._forget_process()  # forked: the parent's threads and locks did not come along
        with self._lock:
            if self._runtime is None:
                clock = self._clock or Clock()
                runtime = Runtime(self.config, clock, partial(_open_thread, self.config, clock))
                runtime.engine.describe(**self.engine._facts)
                for name, subscriber in self._subscribers.items():
                    runtime.subscribers.add(name, *subscriber)
                self._runtime = runtime
            return self._runtime

    def _close_runtime(self, runtime: Runtime, timeout: float) -> None:
        """Let subscribers get the last events. If the app is started again, it starts afresh."""
        with self._lock:
            if self._runtime is not runtime:
                return
            self._runtime = None
        runtime.close(timeout)


def _open_thread(
    config: Config,
    clock: Clock,
    hello: Hello,
    send: Callable[[ToServer], None],
    folder: Path | None,
) -> "Session":
    from inferpulse.companion.companion import Companion

    return Companion(config, clock, hello, "thread", folder).connect(hello, send)


def _unpickle(cls: type[Pulse], origin: Origin, sender: tuple[int, int]) -> Pulse:
    """A copy that stays in its process is a node of its own, as any copy would be."""
    empty = cls.__new__(cls)
    empty._start_empty()
    return empty if sender == _origins.process else _origins.find(origin, empty)
