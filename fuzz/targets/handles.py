"""An engine's reports: none raises or upsets us, and a pickled handle gives the same timeline."""

import functools
import inspect
import json
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from fuzz.targets import take_header, with_header
from inferpulse import Config, Pulse, Request
from inferpulse.server.handles.served import ServedRequest
from inferpulse.testing import ManualClock
from tests.support.inside import companion_of, server_of

# A method's name, and its arguments by position and by name.
Call = tuple[str, list[str], dict[str, Any]]

MAX_INPUT_BYTES = 4096
_REPORTS = {
    name: inspect.signature(method)
    for name, method in inspect.getmembers(Request, inspect.isfunction)
    if not name.startswith("_")
}
_CALLS = """\
{"tokenization_started": {}, "tokenization_completed": {"prompt_tokens": 7}}
{"queued": {"ahead": 2, "index": 0, "at": 0.1}, "overtaken": {"n": 1}}
{"prefill_started": {"prompt_tokens": 7, "cached_tokens": 4, "external_tokens": 2}}
{"media_started": {"items": 2}, "media_completed": {}, "prefill_progress": {"computed_tokens": 6}}
{"tokens": {"n": 2, "index": 0, "at": 0.5}, "preempted": {"kv_usage": 0.9}, "resumed": {}}
{"emit": {"kind": "custom.routed", "to": ["a", 1.5]}}
{"emit": {"kind": "cache_trim", "index": 0, "kv_usage": 0.5}}
{"prompt_counted": {"prompt_tokens": 7, "prompt_index": 0, "index": 1}}
{"finished": {"reason": "stop", "index": 0}}
"""
_REFUSALS = """\
{"tokenization_failed": {"error": null}, "prompt_too_long": {"prompt_tokens": 9000}}
{"overloaded": {}, "unavailable": {}, "failed": {"error": null}}
"""
# These say which request it was.
_OWN_FIELDS = {"id", "request_id", "seq"}


class _Clock(ManualClock):
    """It can go back, so that both requests have the same times."""

    def set(self, now: float) -> None:
        self._now = now


_CLOCK = _Clock()


def seeds() -> Iterator[bytes]:
    return (with_header(calls.encode(), n) for calls in (_CALLS, _REFUSALS) for n in range(2))


def check(data: bytes) -> None:
    header, content = take_header(data)
    calls = list(_read_calls(content, in_numpy=header[0] % 2 == 1))
    here, pickled = _timeline(calls, is_pickled=False), _timeline(calls, is_pickled=True)
    assert here == pickled, f"here:\n{here}\npickled:\n{pickled}"


def _read_calls(content: bytes, *, in_numpy: bool) -> Iterator[Call]:
    """Only those that fit the method's signature. The values can be anything."""
    types: dict[str, Any] = {"parse_int": np.int64, "parse_float": np.float64} if in_numpy else {}
    for line in content.splitlines():
        with suppress(
            ValueError, OverflowError, RecursionError, AttributeError, KeyError, TypeError
        ):
            for name, values in json.loads(line, **types).items():
                kind = [str(values.pop("kind"))] if name == "emit" else []
                _REPORTS[name].bind(None, *kind, **values)
                yield name, kind, values


def _timeline(calls: list[Call], *, is_pickled: bool) -> object:
    parts, companion = server_of(_pulse()), companion_of(_pulse())
    # The clock never passes a second, so earlier requests would use up the rate limit.
    companion.bus._diagnostic_windows.clear()
    _CLOCK.set(0.0)
    record = parts.requests.open("/generate", "text_completion", None)
    _CLOCK.set(1.0)
    request: Request = ServedRequest(record, parts.requests, parts.handles)
    if is_pickled:
        request = pickle.loads(pickle.dumps(request))
    for name, kind, values in calls:
        try:
            getattr(request, name)(*kind, **values)
        except ValueError:
            if name != "emit":
                raise
    parts.requests.close_exchange(record)
    parts.requests.end_now(record)
    assert not (errors := parts.errors.counts + companion.errors.counts), errors
    timeline = msgspec.to_builtins(companion.requests.timeline(companion.requests.get(record.id)))
    timeline["events"] = [_without_own_fields(event) for event in timeline["events"]]
    return msgspec.json.encode(_without_own_fields(timeline))


def _without_own_fields(value: Any) -> dict[str, Any]:
    return {k: v for k, v in msgspec.to_builtins(value).items() if k not in _OWN_FIELDS}


@functools.cache
def _pulse() -> Pulse:
    pulse = Pulse(Config(history=False), clock=_CLOCK)
    server_of(pulse).link.stay_on_thread()
    return pulse
