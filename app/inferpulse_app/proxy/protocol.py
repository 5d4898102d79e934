"""How the proxy reads its clients: with uvicorn's httptools, or with its h11 for odd requests.

httptools costs a fraction of h11. But it loses the body of a request that offers an upgrade, as
Java's client does, sends chunks to HTTP/1.0 clients, tidies targets and takes a head of any size.
"""

import re
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from inferpulse_app.proxy.upstream import MAX_HEAD_BYTES

_match_ordinary_head = re.compile(
    rb'(?:POST|GET|PUT|DELETE|HEAD|PATCH|OPTIONS) /[!"$-~]* HTTP/1\.1\r\n'
    rb"((?:[\w-]+:[\t -~\x80-\xff]*\r\n)*)\r\n"
).match


class ClientProtocol(HttpToolsProtocol):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._arguments = arguments
        self._is_between_requests = True
        # Received since the last of a body: trailers, or the head of a pipelined request.
        self._other_bytes = 0

    def data_received(self, data: bytes) -> None:
        is_idle = self._is_between_requests and (not self.cycle or self.cycle.response_complete)
        if is_idle and not _is_ordinary(data):
            return self._hand_over(data)
        self._other_bytes += len(data)
        super().data_received(data)
        if self._other_bytes > MAX_HEAD_BYTES:
            self.transport.abort()
        return None

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._other_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_between_requests, self._other_bytes = True, 0
        super().on_message_complete()

    def _hand_over(self, data: bytes) -> None:
        """For the rest of the connection."""
        self._unset_keepalive_if_required()
        self.connections.discard(self)
        successor = H11Protocol(**self._arguments)
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)
        if self.flow.write_paused:
            successor.pause_writing()
        successor.data_received(data)


def _is_ordinary(data: bytes) -> bool:
    """Whether the data begins with a whole head, and one that httptools reads as h11 does."""
    if (head := _match_ordinary_head(data, 0, MAX_HEAD_BYTES)) is None:
        return False
    lines = b"\n" + head[1].lower()
    framings = lines.count(b"\ncontent-length:") + lines.count(b"\ntransfer-encoding:")
    return framings < 2 and lines.count(b"\nhost:") == 1 and b"\nupgrade:" not in lines
