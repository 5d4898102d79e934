"""The handle of a request that is being served: in the server's process, or in another."""

import os
import time
from typing import Any

import msgspec

from inferpulse.schema.codes import Source
from inferpulse.schema.facts import Emitted, Reported, ReportName
from inferpulse.schema.payload import Kind
from inferpulse.server.handles.protocol import Address, Failed, Marked, Message
from inferpulse.server.handles.remote import connection_to
from inferpulse.server.handles.server import HandleServer
from inferpulse.server.node.failures import describe_failure
from inferpulse.server.requests.handle import CURRENT, OUTSIDE, Request
from inferpulse.server.requests.open_requests import OpenRequests
from inferpulse.server.requests.reports import Mark
from inferpulse.server.requests.state import RequestState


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

    def __init__(self, state: RequestState, requests: OpenRequests, server: HandleServer) -> None:
        self._state, self._requests, self._server, self._address = state, requests, server, None

    def failed(self, error: BaseException) -> None:
        self._server.failures.request_failed(self._state, describe_failure(error))

    def __reduce__(self) -> tuple[Any, ...]:
        address = self._pass_on()
        return (Request, ()) if address is None else (RemoteRequest, (address,))

    def _emit(
        self, kind: Kind, data: dict[str, Any], source: Source, at: float | None = None
    ) -> None:
        self._server.events.publish_data(kind, data, source, self.id, at)

    def _pass_on(self) -> Address | None:
        if self._address is None and self._state is not None:
            self._address = self._server.register_remote(self._state)
        return self._address


class RemoteRequest(_Passable):
    __slots__ = ()

    def __init__(self, address: Address) -> None:
        self._state, self._requests, self._address = None, None, address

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
        self._send(Failed(self.id or "", describe_failure(error)), is_last=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteRequest, (self._address,)

    def _emit(
        self, kind: Kind, data: dict[str, Any], source: Source, at: float | None = None
    ) -> None:
        self._send(Emitted(_time(at), kind.name, msgspec.json.encode(data), source, self.id))

    def _mark(self, mark: Mark) -> None:
        self._send(Marked(self.id or "", mark))

    def _report(self, name: ReportName, *values: Any, at: float | None = None) -> None:
        self._send(Reported(_time(at), self.id or "", name, values), is_last=name == "finished")

    def _send(self, message: Message, *, is_last: bool = False) -> None:
        if (address := self._address) is not None:
            connection_to(address.folder).send(address.request_id, message, is_last=is_last)


def _time(at: float | None) -> float:
    return time.monotonic() if at is None else at


def _before_fork() -> None:
    if isinstance(request := CURRENT.get(None), ServedRequest):
        request._pass_on()


def _after_fork_in_child() -> None:
    """The child's copy of the handle reports to the server. But the child may go on to work for
    other requests, as a pool's worker does, so it has no current request."""
    if isinstance(request := CURRENT.get(None), ServedRequest):
        request._state = request._requests = None
        request.__class__ = RemoteRequest  # type: ignore[assignment]
    CURRENT.set(OUTSIDE)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
