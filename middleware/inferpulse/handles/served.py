"""The handle of a request that is being served: in the server's process, or in another."""

import os
import time
from collections.abc import Callable
from typing import Any

from inferpulse.events.codes import Source
from inferpulse.events.payload import Kind
from inferpulse.handles.protocol import Address
from inferpulse.handles.remote import connection_to
from inferpulse.handles.server import HandleServer
from inferpulse.node.failures import describe_failure
from inferpulse.requests.handle import CURRENT, OUTSIDE, Request
from inferpulse.requests.record import Record
from inferpulse.requests.store import RequestStore
from inferpulse.requests.transitions import engine as reports


class _Passable(Request):
    """Both kinds have the same slots, so that a fork can turn one into the other."""

    __slots__ = ("_address", "_server")
    _address: Address | None
    _server: HandleServer

    def __deepcopy__(self, memo: object = None) -> Request:
        return self

    __copy__ = __deepcopy__


class ServedRequest(_Passable):
    __slots__ = ()

    def __init__(self, record: Record, store: RequestStore, server: HandleServer) -> None:
        self._record, self._store, self._server, self._address = record, store, server, None

    def failed(self, error: BaseException) -> None:
        self._server.failures.request_failed(self._record, describe_failure(error))

    def __reduce__(self) -> tuple[Any, ...]:
        address = self._pass_on()
        return (Request, ()) if address is None else (RemoteRequest, (address,))

    def _pass_on(self) -> Address | None:
        if self._address is None and self._record is not None:
            self._address = self._server.register_remote(self._record)
        return self._address


class RemoteRequest(_Passable):
    __slots__ = ()

    def __init__(self, address: Address) -> None:
        self._record, self._store, self._address = None, None, address

    @property
    def id(self) -> str | None:
        return self._address and self._address.request_id

    @property
    def tenant(self) -> str | None:
        return self._address and self._address.tenant

    @property
    def cancelled(self) -> bool:
        address = self._address
        return address is not None and connection_to(address.folder).is_cancelled(address.number)

    def failed(self, error: BaseException) -> None:
        self._send("failed", describe_failure(error), None, is_last=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteRequest, (self._address,)

    def _emit(
        self, kind: Kind, data: dict[str, Any], source: Source, at: float | None = None
    ) -> None:
        self._send("emit", (kind.name, data, source), at)

    def _report(self, transition: Callable[..., None], *args: Any, at: float | None = None) -> None:
        self._send(transition.__name__, args, at, is_last=transition is reports.finished)

    def _send(self, name: str, values: object, at: float | None, *, is_last: bool = False) -> None:
        if (address := self._address) is not None:
            now = time.monotonic()
            at = now if at is None else min(now, max(at, 0.0))  # JSON has no NaN or infinity
            connection_to(address.folder).send(address.number, name, values, at, is_last=is_last)


def _before_fork() -> None:
    if isinstance(request := CURRENT.get(None), ServedRequest):
        request._pass_on()


def _after_fork_in_child() -> None:
    """The child's copy of the handle reports to the server. But the child may go on to work for
    other requests, as a pool's worker does, so it has no current request."""
    if isinstance(request := CURRENT.get(None), ServedRequest):
        request._record = request._store = None
        request.__class__ = RemoteRequest  # type: ignore[assignment]
    CURRENT.set(OUTSIDE)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
