"""Three workers that are killed and reloaded, with tenants under adaptive admission."""

import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from soak import checks
from soak.client import Client, Response
from soak.faults import lose_companion
from soak.load import Load, baseline, show
from soak.mix import UNWRAPPED_APP, RequestPlan, make_plans
from tests.history.saved import SavedHistory
from tests.support.servers import APP_FACTORY, BIN, ProcessServer
from tests.support.waiting import wait_until

WORKERS = 3
# A kill may lose the rows of this many seconds.
LOST_S = 2
TENANTS = {
    "chat": {"priority": "high", "first_token_target": 0.5},
    "batch": {"priority": "low", "max_concurrent": 8},
}
SETTINGS = {
    "admission": "adaptive",
    "tenant_from": "header:x-team",
    "tenants": json.dumps(TENANTS),
    "request_timeout": 2,
    "history_max_bytes": "1GiB",
    "strict": 0,
}

Period = tuple[float, float]


def gunicorn(factory: str, workers: int) -> list[object]:
    return [
        *(BIN / "gunicorn", f"{factory}()", "--bind", "127.0.0.1:{port}", "--workers", workers),
        *("--worker-class", "uvicorn_worker.UvicornWorker", "--no-control-socket"),
        *("--keep-alive", "600", "--log-level", "critical"),
    ]


class Replacements:
    """Kills the companion and then one worker, and then has the server replace them all."""

    def __init__(self, node: ProcessServer) -> None:
        self.kills: list[Period] = []
        self.reloads: list[Period] = []
        self._node = node

    def wait_for_workers(self, without: set[int]) -> set[int]:
        def pids() -> set[int] | None:
            with contextlib.suppress(httpx.TransportError):
                found = {worker["pid"] for worker in self._node.state()["workers"]}
                return found if len(found) == WORKERS and found.isdisjoint(without) else None
            return None

        return set(wait_until(pids, 120, f"{WORKERS} workers"))

    def __call__(self, wait_for_requests: Callable[[int], None]) -> None:
        lose_companion(self._node, wait_for_requests)
        wait_for_requests(500)
        victim, began = random.choice(list(self.wait_for_workers(set()))), time.time()
        os.kill(victim, signal.SIGKILL)
        self.kills.append((began - LOST_S, time.time() + 0.5))
        old = self.wait_for_workers({victim})
        wait_for_requests(500)
        began = time.time()
        self._node.process.send_signal(signal.SIGHUP)
        self.wait_for_workers(old)
        self.reloads.append((began, time.time()))


def classify(plan: RequestPlan, got: Response, unwrapped: Response | None) -> checks.ClientResult:
    """Uvicorn adds a header to the last answers of a worker that is stopping."""
    got.headers = [header for header in got.headers if header != (b"connection", b"close")]
    if unwrapped is not None and (b"connection", b"close") in unwrapped.headers:
        unwrapped.headers.remove((b"connection", b"close"))
    return checks.classify_response(plan, got, unwrapped)


def soak_workers(requests: int, folder: Path) -> list[str]:
    with ProcessServer(gunicorn(UNWRAPPED_APP, 1), folder) as bare:
        unwrapped = baseline(bare, Client(bare.port), make_plans(random.Random(1)))
    with ProcessServer(gunicorn(APP_FACTORY, WORKERS), folder, **SETTINGS) as node:
        for client in (node.http, node.admin):  # their worker may be gone by the next call
            client.headers["connection"] = "close"
        replacements = Replacements(node.wait_until_ready())
        load = Load(partial(Client, node.port), unwrapped, classify)
        rounds = load.apply_with_faults(requests, {"kills and a reload": replacements})
        problems = list(checks.nothing_is_held(node))
        state = node.state()
        problems += checks.clean_exit(node)
    saved = SavedHistory(node.state_dir)
    endings = checks.saved_endings(saved, load.times)
    load.show()
    show("faults", rounds)
    show("outcomes", Counter(ending for found in endings.values() for ending in found))
    if errors := state["events"]["internal_errors"]:
        problems.append(f"inferpulse had errors of its own in {errors}: {node.log[-2000:]}")
    return [*problems, *check_requests(load, endings, replacements, state["totals"])]


def check_requests(
    load: Load, endings: dict[str, list[str]], replacements: Replacements, totals: dict[str, Any]
) -> Iterator[str]:
    def overlaps(client_id: str, periods: list[Period]) -> bool:
        sent, ended = load.times[client_id]
        return any(sent <= end and ended >= start for start, end in periods)

    judged, lost = {}, 0
    for client_id, seen in load.seen.items():
        found = endings.get(client_id, [])
        is_open = found in ([], ["unfinished"])
        if is_open and overlaps(client_id, replacements.kills):
            lost += 1
            if seen.is_wrong:
                yield f"request {client_id}: {seen.what}"
        # A worker that stops closes its idle connections, perhaps just as a request is sent on one.
        elif found or seen.was_answered or not overlaps(client_id, replacements.reloads):
            judged[client_id] = seen
    yield from checks.each_request(judged, endings)
    saved = Counter(ending.split()[0] for one in judged for ending in endings.get(one, []))
    received, ended = totals["received"], Counter(totals)
    del ended["received"]
    if ended.total() != received or saved - ended or (ended - saved).total() > lost:
        yield f"history has {saved} and the kills struck {lost} more, but the totals are {totals}"
    if received < (answered := sum(seen.was_answered for seen in load.seen.values())):
        yield f"{answered} were answered, but the totals are {totals}"
    print(f"{lost:,} requests have no outcome in history, all within {LOST_S} s of a kill")
