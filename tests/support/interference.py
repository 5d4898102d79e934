"""Streams and long prompts on a real engine, and what the scripted device says that they did."""

import contextlib
import itertools
import socket
import threading

from tests.support.client import lost
from tests.support.engine_server import MODEL
from tests.support.step_times import card
from tests.support.waiting import wait_until

_numbers = itertools.count(1)
CALLS = []


class Call:
    """A completion that is read on a thread. The engine builds its own ids from `name`."""

    def __init__(self, node, tenant, prompt=20, output=20_000, *, headers=(), via=None, **options):
        number = next(_numbers)
        self.name, self.node, self.received = f"call{number}x", node, b""
        ids = prompt if isinstance(prompt, list) else [number] + [100] * (prompt - 1)
        body = {"model": MODEL, "prompt": ids, "max_tokens": output}
        headers = {"x-team": tenant, **dict(headers)}
        options.update(node.call_options(self.name))
        self._socket = node.send_raw(
            self.name, "/v1/completions", headers, via, stream=True, **body, **options
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        CALLS.append(self)

    def _read(self):
        self._socket.settimeout(None)
        with contextlib.suppress(OSError):  # `leave` resets the connection
            while b"[DONE]" not in self.received[-100:] and (data := self._socket.recv(2**16)):
                self.received += data

    @property
    def timeline(self):
        return wait_until(lambda: self.node.timeline(self.name), 60, self.name)

    def wait_for_tokens(self, count):
        wanted = self.received.count(b"data:") + count
        wait_until(lambda: self.received.count(b"data:") >= wanted, 60, "more tokens")
        return self

    def ended(self):
        return self.node.ended(self.name)

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._socket.close()

    def leave(self):
        self.close()
        return self.ended()

    def true_steps(self, worker):
        return [step for step in worker.true_steps() if any(self.name in key for key in step.rows)]


def streaming(server, count, tenant="chat", **options):
    calls = [Call(server, tenant, **options) for _ in range(count)]
    return [call.wait_for_tokens(30) for call in calls]


def close_all():
    """So that a test which failed leaves no load for the next."""
    while CALLS:
        CALLS.pop().close()


def leave_idle_and_clean(server):
    close_all()
    wait_until(server.is_idle)
    server.assert_clean()


def assert_blamed(timeline, culprit, worker):
    """At least what its prompt was scripted to add, and at most the time that it really took."""
    steps, found = culprit.true_steps(worker), culprit.ended()
    scripted_s = sum(
        card(list(step.rows.values()))
        - card([row for key, row in step.rows.items() if culprit.name not in key])
        for step in steps
    )
    seconds = lost(timeline, "other_prefill", request_id=found["id"], tenant=found["tenant"])
    assert 0.85 * scripted_s <= seconds <= 1.1 * (steps[-1].end - steps[0].start) + 0.1, timeline
    return seconds
