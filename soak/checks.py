"""What must be true when it is over. Each check yields the problems that it finds."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from inferpulse.companion.store.journal_reader import JournalReader
from inferpulse.companion.store.query.selection import Search, Selection
from soak.client import Response
from soak.mix import RequestPlan
from tests.history.saved import SavedHistory
from tests.support.servers import ProcessServer
from tests.support.waiting import wait_until

_REFUSALS = {429: ("overloaded",), 503: ("draining", "unavailable")}
_DEADLINES = ("timed_out queue_timeout", "timed_out request_timeout", "timed_out drain_timeout")
_OUR_ERROR = re.compile(rb"did not finish in time|drained before|waited too long")


class ClientResult(NamedTuple):
    """What the client observed, and the server outcomes that are consistent with it."""

    what: str
    endings: tuple[str, ...]
    was_answered: bool = True
    # It got something else than the answer, a part of it, or a refusal.
    is_wrong: bool = False


def classify_response(plan: RequestPlan, got: Response, unwrapped: Response | None) -> ClientResult:
    if got == unwrapped:
        # A deadline can pass while the last bytes of an answer that breaks off are on their way.
        return ClientResult(
            "served as by the unwrapped app", plan.outcomes + (() if got.complete else _DEADLINES)
        )
    if plan.disconnects:  # before any body, so the status is all that it knows
        left, refused = "cancelled client_disconnected", "rejected"
        by_status = {None: (left, refused), 200: (left,), 429: (refused,), 503: (refused,)}
        endings = (*by_status.get(got.status, ()), *_DEADLINES)
        return ClientResult("left", endings, got.status is not None)
    if got.status is None:
        return ClientResult("the connection closed with no answer", (), was_answered=False)
    if got.status in (429, 503, 504) and _OUR_ERROR.search(got.body):
        return ClientResult("timed out before any answer", _DEADLINES)
    if got.status in _REFUSALS:
        return ClientResult(
            "refused", tuple(f"rejected {reason}" for reason in _REFUSALS[got.status])
        )
    if got.status == 200 and (not got.complete or _OUR_ERROR.search(got.body[-400:])):
        frames = re.split(rb"(?<=\n)(?=event: error|data: |\{)", got.body)
        served = b"".join(frames[:-2] if got.complete else frames)
        if unwrapped is None or unwrapped.body.startswith(served):
            return ClientResult("cut off", _DEADLINES)
    return ClientResult(f"{plan.kind} request {plan.body[:200]!r} got {got}", (), is_wrong=True)


def each_request(seen: dict[str, ClientResult], endings: dict[str, list[str]]) -> Iterator[str]:
    for client_id, (what, allowed, *_) in seen.items():
        found = endings.get(client_id, [])
        if len(found) != 1 or not found[0].startswith(allowed):
            yield f"request {client_id}: {what}, and its outcomes are {found}"


def totals(node: ProcessServer, sent: int, endings: dict[str, list[str]]) -> Iterator[str]:
    outcomes = Counter(ending.split()[0] for found in endings.values() for ending in found)
    state = node.state()
    if +Counter(state["totals"]) != {"received": sent, **outcomes} or state["in_flight"]:
        yield f"{sent} were sent and ended as {outcomes}, but the totals are {state['totals']}"
    for outcome, count in outcomes.items():
        if (scraped := node.metric("inferpulse_requests_total", outcome=outcome)) != count:
            yield f"{count} {outcome}, but /metrics has {scraped}"
    if state["companion"]["lost_facts"]:
        yield f"facts were lost: {state['companion']}"
    if errors := state["events"]["internal_errors"].keys() - {"subscriber"}:
        yield f"inferpulse had errors of its own in {errors}: {node.log[-2000:]}"


def resource_counts(node: ProcessServer) -> dict[str, int]:
    return dict(node.http.get("/soak/resources").json())


def nothing_is_held(node: ProcessServer) -> Iterator[str]:
    def held() -> dict[str, int]:
        state = node.state()
        return +Counter(in_flight=state["in_flight"], queued=state["capacity"]["queued"])

    try:
        wait_until(lambda: not held(), 30)
    except TimeoutError:
        yield f"with no client left, the node still has {held()}"


def clean_exit(node: ProcessServer) -> Iterator[str]:
    node.terminate()
    if (status := node.process.wait(60)) not in (0, -15):
        yield f"the server exited with {status}: {node.log[-900:]}"


def saved_endings(
    saved: SavedHistory, times: dict[str, tuple[float, float]]
) -> dict[str, list[str]]:
    """By the caller's request id. They are read ten seconds at a time, to bound the memory."""
    endings = defaultdict(list)
    sent = [int(at) for at, _ in times.values()]
    for since in range(min(sent), max(sent) + 60, 10):
        for row in saved.requests(Search(since=since, until=since + 10, limit=10**6))["requests"]:
            ending = f"{row['outcome']} {row['reason']}" if row["outcome"] else "unfinished"
            endings[row["client_id"]].append(ending)
        assert not saved.problems, saved.problems
    return dict(endings)


def leaks(count: Callable[[], dict[str, int]], before: dict[str, int]) -> Iterator[str]:
    def grown() -> list[str]:
        now = count()
        return [
            f"{name} went from {n} to {now[name]}" for name, n in before.items() if now[name] > n
        ]

    try:  # an export or an incident may be under way
        wait_until(lambda: not grown(), 30)
    except TimeoutError:
        yield from grown() or ["something had grown each time that it was counted"]


def history(
    saved: SavedHistory, usage: dict[str | None, Any], endings: dict[str, list[str]]
) -> Iterator[str]:
    """`usage` is what the server had counted in memory."""
    kept = {
        row["tenant"]: row for run in saved.usage(Selection())["nodes"] for row in run["tenants"]
    }
    if kept != usage:
        yield f"the usage was {usage}, but history has {kept}"
    if not (rows := saved.requests(Search(limit=1000))["requests"]):
        yield "history has no rows"
    for row in rows:
        if not endings[row["client_id"]][0].startswith(row["outcome"] or "no outcome"):
            yield f"request {row['client_id']} ended as {endings[row['client_id']]}, not as {row}"
    yield from saved.problems
    yield from (incident["summary"] for incident in saved.unclean_stops())


def journal(reader: JournalReader) -> Iterator[str]:
    kinds = [event["kind"] for event in reader]
    if kinds[-1:] != ["node_stopped"]:
        yield f"the journal ends with {kinds[-3:]}"
    yield from map(str, reader.problems)
