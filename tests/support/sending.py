"""Feeds a response's reader as a server does: through the `send` that passes over plain chunks."""

import math
from types import SimpleNamespace

from inferpulse.server.http.response_state import ResponseState
from inferpulse.server.http.send_wrapper import SendWrapper


def send_through(reader, pieces):
    services = SimpleNamespace(
        clock=SimpleNamespace(monotonic=float),
        errors=SimpleNamespace(record=_raise),
        loop_watch=SimpleNamespace(checks=0),
        requests=SimpleNamespace(close_exchange=lambda state: None),
    )
    state = SimpleNamespace(response=reader.response, answered_at=None, outcome=None)
    sender = SendWrapper(_discard, _discard, services, state, reader.dialect, None)
    sender.reader, sender.stage, sender._progress_due = reader, ResponseState.OPEN, math.inf
    for piece in pieces:
        message = {"type": "http.response.body", "body": piece, "more_body": True}
        for _ in sender.send(message).__await__():
            pass


async def _discard(message):
    pass


def _raise(where, error):
    raise error
