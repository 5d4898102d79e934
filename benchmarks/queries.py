"""A large history, and the time of each query of it: through the route, and through the command."""

import itertools
import json
import math
import os
import random
import statistics
import subprocess
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from benchmarks.report import percentile, row, target
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.backlog import row_for_history
from inferpulse.companion.store.history.folder import FOLDER, SERVED, HistoryFolder
from inferpulse.companion.store.history.runs import RunFile
from inferpulse.companion.store.history.writer import Writer
from inferpulse.schema.timeline import Timeline
from tests.support.client import TOKEN
from tests.support.servers import BIN, ProcessServer

DAY_S = 86_400
TENANTS = 50
TRIES = 3
LISTS = (
    *("", "sort=slowest", "outcome=failed", "tenant=team-7&sort=slowest", "model=adapter"),
    *("model=base&sort=slowest", "min_duration=20s", "since=13h&until=12h&sort=slowest"),
    "tenant=nobody",
)


class Filled(NamedTuple):
    requests: int
    bytes_each: float
    written_each: float
    # A hundred of them.
    known: list[Timeline]
    # From this time on, with the times of those that completed since.
    day_began: float
    durations: list[float]


def fill(
    state_dir: Path, samples: list[Any], max_bytes: int, *, last_day: int, month_before: int = 0
) -> Filled:
    """Each is one of the samples, with ids of its own. A culprit is a request just before it."""
    node, folder = NodeIdentity("earlier", "0000beef"), HistoryFolder(state_dir / FOLDER)
    run_file, rng = RunFile(node, node.id, 1, max_bytes), random.Random(1)
    writer, began, count = Writer(folder, run_file), time.time() - DAY_S, last_day + month_before
    writer.announce()
    written = psutil.Process().io_counters().write_bytes
    times = itertools.chain(
        (began - 30 * DAY_S * n / month_before for n in range(month_before, 0, -1)),
        (began + DAY_S * n / last_day for n in range(last_day)),
    )
    known, durations, rows, recent = [], [], [], [("0" * 20, "team-0")] * 32
    for number, (at, sample) in enumerate(zip(times, itertools.cycle(samples))):
        one = msgspec.convert(sample, Timeline)
        one.id, one.client_id = rng.randbytes(6).hex() + node.id, str(uuid.uuid4())
        one.response_id = f"chatcmpl-{rng.randbytes(16).hex()}"
        one.node, one.node_id, one.received_at = node.name, node.id, at
        one.tenant, one.model = (
            f"team-{rng.randrange(TENANTS)}",
            rng.choice(["base"] * 9 + ["adapter"]),
        )
        one.duration_s = (one.duration_s or 0) * rng.uniform(0.5, 2)
        one.outcome = "failed" if rng.random() < 0.002 else "completed"
        for delay in (delay for delay in one.delays or () if delay.request_id):
            delay.request_id, delay.tenant = rng.choice(recent)
        recent[number % len(recent)] = one.id, one.tenant
        rows.append(row_for_history(one, (one.tenant, one.model), number, 12))
        if at >= began and one.outcome == "completed":
            durations.append(one.duration_s)
        if number % (count // 100) == 0:
            known.append(one)
        if len(rows) == 1000:
            writer.write(SERVED, rows, {}, [], [])
    writer.close()
    run_file.remove()
    size = sum(path.stat().st_size for path in folder.path.iterdir())
    written = psutil.Process().io_counters().write_bytes - written
    return Filled(count, size / count, written / count, known, began, sorted(durations))


def time_queries(server: ProcessServer, filled: Filled) -> None:
    def get(path: str) -> Any:
        return server.admin.get(f"/pulse/{path}", timeout=70).raise_for_status().json()

    def command(*words: object) -> Any:
        settings = {**os.environ, "INFERPULSE_ADMIN_TOKEN": TOKEN}
        line = [BIN / "inferpulse", *map(str, words)]
        return subprocess.run(line, env=settings, capture_output=True, check=True).stdout

    get("summary?since=1s")  # which waits for the writer, so the start is over
    for name in ("id", "client_id", "response_id"):
        results = [_timed(get, f"requests/{getattr(one, name)}", tries=1) for one in filled.known]
        assert [answer["id"] for _, answer in results] == [one.id for one in filled.known]
        target(f"lookup by {name}, p95", percentile([s for s, _ in results], 0.95) * 1e3, 10, " ms")
    for query in LISTS:
        seconds, first = _timed(get, f"requests?{query}")
        if "next" in first:
            seconds = max(seconds, _timed(get, f"requests?{query}&after={first['next']}")[0])
        target(f"a page of {first['matched']:,}: {query or 'the newest'}", seconds, 0.3, " s")
    day = f"{filled.day_began - 0.001:f}"
    seconds, summary = _timed(get, f"summary?since={day}")
    target(f"a day's summary, of {summary['total']['requests']:,}", seconds, 1, " s")
    found, exact = summary["total"]["distributions"]["duration_s"], filled.durations
    errors = [found[f"p{p}"] / exact[math.ceil(len(exact) * p / 100) - 1] - 1 for p in (50, 90, 99)]
    target("  its worst percentile is off by", max(map(abs, errors)) * 100, 1, "%")
    target("  for one tenant", _timed(get, f"summary?since={day}&tenant=team-7")[0], 1, " s")
    target("a day's trend", _timed(get, f"trend?since={day}")[0], 1, " s")
    target("  for one tenant", _timed(get, f"trend?since={day}&tenant=team-7")[0], 1, " s")
    row("a summary of all", f"{_timed(get, 'summary')[0]:.2f} s")
    seconds, usage = _timed(get, "usage?since=32d&group_by=tenant,day")
    assert sum(one["requests"] for one in usage["tenants"]) == filled.requests
    target(f"a month's usage, in {len(usage['tenants']):,} rows", seconds, 0.5, " s")
    for source in (("--url", server.url), ("--file", server.state_dir)):
        month = "usage", *source, "--since", "32d", "--by", "tenant,day"
        seconds, printed = _timed(command, *month, "--json")
        assert sum(one["requests"] for one in json.loads(printed)["tenants"]) == filled.requests
        target(f"{source[0]}: a month's usage", seconds, 0.5, " s")
        target("  as a table", _timed(command, *month)[0], 0.5, " s")
        target("  a day's report", _timed(command, "report", *source, "--since", day)[0], 1, " s")
        target("  explain ID", _timed(command, "explain", filled.known[50].id, *source)[0], 1, " s")


def _timed(work: Callable[..., Any], *arguments: object, tries: int = TRIES) -> tuple[float, Any]:
    """The median."""
    times = []
    for _ in range(tries):
        began, answer = time.perf_counter(), work(*arguments)
        times.append(time.perf_counter() - began)
    return statistics.median(times), answer
