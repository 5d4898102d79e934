"""Chooses, among the runs that the sources have, those that `plan` and `compare` are about."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from msgspec.structs import replace

from inferpulse.companion.store.query.selection import Selection
from inferpulse.companion.store.rows import QUARTER_HOUR
from inferpulse.schema.runs import MAX_REPLAYED, RecordedRun, RunDetail
from inferpulse_app.exits import CommandError, Exit
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.views.values import pluralize

_QUARTER_S, _QUARTERS_IN_HOUR = QUARTER_HOUR // 10**6, 4
# With no range: the busiest hour of this time, made longer until it has so many requests.
DEFAULT_AGE_S, _WANTED_REQUESTS = 7 * 86400, 2000


async def list_runs(group: SourceGroup, wanted: Selection, detail: RunDetail) -> list[RecordedRun]:
    """The oldest first. Of a run that several sources have, the fullest copy."""
    answers = await group.ask(lambda source: source.runs(wanted, detail))
    runs = sorted((run for answer in answers for run in answer), key=count_requests)
    distinct = {(run.node, run.node_id): run for run in runs}
    return sorted(distinct.values(), key=lambda run: run.began_at)


def count_requests(run: RecordedRun) -> int:
    return sum(count for _, _, count in run.traffic)


def like_the_last(runs: Sequence[RecordedRun]) -> list[RecordedRun]:
    """Those with traffic that had the same setup as the last of them."""
    used = [run for run in runs if run.traffic and run.setup]
    last = used[-1].setup if used else None
    return [run for run in used if run.setup and last and not run.setup.changes_to(last)]


async def runs_to_replay(
    group: SourceGroup, wanted: Selection
) -> tuple[list[RecordedRun], list[str]]:
    """With a sentence for each thing that is left out."""
    listed = await list_runs(group, wanted, "setup")
    if not (alike := like_the_last(listed)):
        group.refuse_if_unreadable()
        what = "comes from a release that kept too little to replay"
        why = what if any(run.traffic for run in listed) else "has no requests"
        where = "The history of that range" if wanted.has_range else "History"
        raise CommandError(Exit.NOT_FOUND, f"{where} {why}.")
    notes, chosen = [], _busiest(alike, wanted)
    others = [run for run in listed if run.traffic and run not in alike]
    if not wanted.has_range and sum(map(count_requests, alike)) >= _WANTED_REQUESTS:
        others = [run for run in others if run.last_at >= (chosen.since or 0)]
    if others:
        notes.append(f"This leaves out {pluralize(len(others), 'earlier run')} with another setup.")
    if wanted.has_range and chosen != wanted:
        notes.append(
            f"A replay has at most {MAX_REPLAYED:,} requests, so this is the busiest part."
        )
    ids, read = {run.node_id for run in alike}, await list_runs(group, chosen, "requests")
    runs = [run for run in read if run.requests and run.setup and run.node_id in ids]
    if not runs:
        raise CommandError(Exit.NOT_FOUND, "The history of that range has no requests.")
    return runs, notes


def _busiest(runs: Sequence[RecordedRun], wanted: Selection) -> Selection:
    """Within `wanted`."""
    counts = Counter[int]()
    for first_at, _, count in (quarter for run in runs for quarter in run.traffic):
        counts[int(first_at // _QUARTER_S)] += count
    oldest = min(counts) if wanted.has_range else max(counts) - DEFAULT_AGE_S // _QUARTER_S
    quarters = sorted(quarter for quarter in counts if quarter >= oldest)

    totals = list(accumulate(counts[n] for n in range(quarters[0] - 1, quarters[-1] + 1)))

    def best_of(length: int) -> tuple[int, int]:
        """The most requests in so many quarters in a row, and the first of those."""
        starts = (quarter - quarters[0] for quarter in quarters)
        sums = ((totals[min(n + length, len(totals) - 1)] - totals[n], n) for n in starts)
        count, start = max(sums)
        return count, quarters[0] + start

    length = whole = len(totals) - 1
    if not wanted.has_range:
        length = _QUARTERS_IN_HOUR
        while length < whole and best_of(length)[0] < _WANTED_REQUESTS:
            length *= 2
    elif counts.total() <= MAX_REPLAYED:
        return wanted
    while length > 1 and best_of(length)[0] > MAX_REPLAYED:
        length //= 2
    count, quarter = best_of(length)
    firsts = (at for run in runs for at, _, _ in run.traffic if at >= quarter * _QUARTER_S)
    start, end = max(min(firsts), wanted.since or 0), float(quarter + length) * _QUARTER_S
    if count > MAX_REPLAYED:  # with room for an uneven rate
        end = min(end, start + _QUARTER_S * MAX_REPLAYED / count / 2)
    return replace(wanted, since=start, until=min(end, wanted.until or end))
