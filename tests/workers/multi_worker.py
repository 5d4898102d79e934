"""A server of several workers, and a way to reach a chosen one."""

import contextlib
import http.client
import json
import os
import signal

import httpx

from tests.support.client import CHAT, TOKEN, NodeClient
from tests.support.frames import ANSWER
from tests.support.frames import TOKEN as A_TOKEN
from tests.support.servers import BIN, ProcessServer
from tests.support.waiting import wait_until

PAUSED = [A_TOKEN, {"gate": "go"}, *ANSWER]
FACTORY = "tests.workers.app:steerable_app"
UVICORN = [
    *(BIN / "uvicorn", "--factory", FACTORY, "--port", "{port}", "--no-access-log"),
    *("--workers", "2", "--timeout-keep-alive", "300", "--timeout-worker-healthcheck", "300"),
]
GUNICORN = [
    *(BIN / "gunicorn", f"{FACTORY}()", "--bind", "127.0.0.1:{port}", "--workers", "2"),
    *("--worker-class", "uvicorn_worker.UvicornWorker", "--no-control-socket"),
    *("--keep-alive", "300", "--timeout", "300", "--graceful-timeout", "120"),
]
SERVERS = {"uvicorn": UVICORN, "gunicorn": GUNICORN, "preloaded": [*GUNICORN, "--preload"]}


@contextlib.contextmanager
def frozen(*pids):
    pids = [pid for pid in pids if _process_state(pid) != "T"]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        for pid in pids:
            wait_until(lambda pid=pid: _process_state(pid) == "T")
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def _process_state(pid):
    with open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0]


class Worker(NodeClient):
    """Its clients keep one connection each, and so stay with the worker that accepted it."""

    def __init__(self, server, pid, others, probe="/pid"):
        super().__init__(server.port)
        self.pid = pid
        self._others = others
        self._probe = probe
        self.http.close()
        self.http = self.admin = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {TOKEN}"},
            limits=httpx.Limits(keepalive_expiry=None),
            timeout=30,
            trust_env=False,
            verify=False,
        )
        with frozen(*others):
            self.http.get(probe)

    def connection(self):
        """A further connection to this worker."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        self.resources.callback(connection.close)
        with frozen(*self._others):
            connection.request("GET", self._probe)
            connection.getresponse().read()
        return connection

    def begin(self, client_id="", connection=None, **body):
        """Sends a request that pauses at the gate `go`, and reads nothing yet."""
        connection = connection or self.connection()
        headers = {"x-request-id": client_id, "content-type": "application/json"}
        connection.request("POST", CHAT, json.dumps({"script": PAUSED, **body}), headers)
        return connection

    def events(self, query="", last_id=None):
        """The frames of `/pulse/events`, each as (id, data)."""
        connection = self.connection()
        headers = {"authorization": f"Bearer {TOKEN}", "last-event-id": last_id or ""}
        connection.request("GET", f"/pulse/events?{query}", headers=headers)
        return _frames(connection.getresponse())

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)


def _frames(response):
    assert response.status == 200
    position = None
    for line in response:
        if line.startswith(b"id: "):
            position = line[4:].strip().decode()
        elif line.startswith(b"data: "):
            yield position, json.loads(line[6:])


def read_until(frames, kind):
    """The frames up to and including the first of that kind."""
    seen = []
    for frame in frames:
        seen.append(frame)
        if frame[1]["kind"] == kind:
            return seen
    raise AssertionError(f"the stream ended with no {kind}: {seen}")


def wait_for_workers(server, count=2, without=(), probe="/pid"):
    """Waits for that many workers, none of them one of `without`."""

    def all_joined():
        with contextlib.suppress(httpx.TransportError):
            pids = {worker["pid"] for worker in server.state()["workers"]}
            return len(pids) == count and pids.isdisjoint(without) and sorted(pids)

    pids = wait_until(all_joined, 120, f"{count} workers")
    workers = [Worker(server, pid, set(pids) - {pid}, probe) for pid in pids]
    for worker in workers:
        server.resources.callback(worker.close)
    return workers


@contextlib.contextmanager
def multi_worker_server(command, folder, **settings):
    with ProcessServer(command, folder, **settings) as server:
        server.wait_until_ready()
        yield server, *wait_for_workers(server)
        assert "serving goes on" not in server.log, server.log
        assert "Traceback" not in server.log, server.log
