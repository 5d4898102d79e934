"""What the requests of several sources add up to. Each run of a node counts once."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from inferpulse.companion.store.query.selection import MAX_LISTED, Search, Selection, search_in
from inferpulse.companion.store.query.summary import SummaryAnswer
from inferpulse.companion.store.query.usage import Grouping
from inferpulse.schema.summary import Summary
from inferpulse.schema.timeline import IN_FLIGHT
from inferpulse.schema.usage import Usage, merge_usage
from inferpulse_app.records.tables import summarize_listed
from inferpulse_app.records.totals import Totals
from inferpulse_app.sources.group import SourceGroup

Run = TypeVar("Run", Summary, Usage)


class UsageTotals(NamedTuple):
    whole: Usage
    # By the node's label, in a table by tenant alone. `None` is for old totals that were merged.
    by_node: dict[str | None, Usage]
    nodes: list[str | None]
    rounded: bool

    def to_json(self, *, with_nodes: bool) -> dict[str, Any]:
        found: dict[str, Any] = {"tenants": self.whole.tenants}
        if with_nodes and (self.by_node or not self.nodes):
            found["by_node"] = [{"node": n, "tenants": u.tenants} for n, u in self.by_node.items()]
        notes = {"idle": self.whole.idle, "rounded": self.rounded}
        return found | {name: value for name, value in notes.items() if value}


async def add_up_usage(group: SourceGroup, wanted: Selection, grouping: Grouping) -> UsageTotals:
    answers = await group.ask(lambda source: source.usage(wanted, grouping))
    runs = _distinct_runs(run for answer in answers for run in answer.nodes)
    by_node, labels = defaultdict(list), group.labels
    for run in runs:
        by_node[labels.of(run.node or None, run.node_id or None)].append(run)
    nodes, by = sorted(by_node, key=lambda node: node or ""), grouping.by
    return UsageTotals(
        merge_usage(runs, by),
        {node: merge_usage(by_node[node], by) for node in nodes if by == ("tenant",)},
        nodes,
        any(answer.rounded for answer in answers),
    )


async def add_up_ended(group: SourceGroup, wanted: Selection) -> Totals:
    return _totals(group, wanted, await group.ask(lambda source: source.summary(wanted)), [])


async def add_up_requests(group: SourceGroup, wanted: Selection, limit: int) -> Totals:
    """With no range, also what the requests in flight have lost so far."""
    answers, in_flight = await group.ask(lambda source: source.summary(wanted)), []
    if group.replicas and not wanted.has_range:
        running = search_in(wanted, outcomes=frozenset([IN_FLIGHT]), limit=MAX_LISTED)
        lists = await group.ask(lambda source: source.requests(running))
        in_flight = summarize_listed(one for listed in lists for one in listed).nodes
    totals = _totals(group, wanted, answers, in_flight)
    # A culprit may have been in flight while its victims had ended, or the other way round.
    unknown = {c.request_id: c for c in totals.whole.culprits[:limit] if c.input_tokens is None}
    if unknown:
        by_id = Search(ids=frozenset(unknown), limit=len(unknown))
        for listed in await group.ask(lambda source: source.requests(by_id)):
            for one in (one for one in listed if one.id in unknown):
                unknown[one.id].input_tokens = one.input_tokens
    return totals


def _totals(
    group: SourceGroup, wanted: Selection, answers: list[SummaryAnswer], in_flight: list[Summary]
) -> Totals:
    runs = _distinct_runs(run for answer in answers for run in answer.nodes)
    oldest_at = min((one.oldest_at for one in answers if one.oldest_at is not None), default=None)
    expired = max(one.expired for one in answers) if wanted.has_range else 0
    return Totals(runs + in_flight, group.labels, oldest_at, expired)


def _distinct_runs(runs: Iterable[Run]) -> list[Run]:
    """A node, its neighbours on one state folder and a copy of that may each report a run."""
    kept: dict[str, Run] = {}
    for run in runs:
        # Merged totals have no id. Two folders would hardly give the same figures.
        key = run.node_id or repr(run)
        kept[key] = max(kept.get(key, run), run, key=lambda one: one.requests)
    return list(kept.values())
