"""What the requests of several sources add up to. Each run of a node counts once."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from msgspec import to_builtins
from msgspec.structs import astuple

from inferpulse.companion.store.history.usage import add_amounts
from inferpulse_app.records.history_schema import HistorySummary, RunSummary, RunUsage
from inferpulse_app.records.request_filter import RequestFilter
from inferpulse_app.records.request_lists import MAX_LISTED, Timelines, distinct
from inferpulse_app.records.schema import Usage
from inferpulse_app.records.totals import Totals
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.protocol import Source

Run = TypeVar("Run", RunSummary, RunUsage)


class UsageTotals(NamedTuple):
    tenants: list[Usage]
    # By the node's label. `None` is for old totals that have been merged.
    by_node: dict[str | None, list[Usage]]
    rounded: bool

    def to_json(self, *, with_nodes: bool) -> dict[str, Any]:
        found: dict[str, Any] = {"tenants": to_builtins(self.tenants)}
        if with_nodes:
            parts = self.by_node.items()
            found["by_node"] = [{"node": n, "tenants": to_builtins(rows)} for n, rows in parts]
        return {**found, "rounded": True} if self.rounded else found


async def add_up_usage(group: SourceGroup, wanted: RequestFilter) -> UsageTotals:
    answers = await group.ask(lambda source: source.usage(wanted))
    by_node: defaultdict[str | None, list[Usage]] = defaultdict(list)
    labels = group.labels
    for run in _distinct_runs(run for answer in answers for run in answer.nodes):
        by_node[labels.of(run.node, run.node_id)] += run.tenants
    return UsageTotals(
        _by_tenant(row for rows in by_node.values() for row in rows),
        {node: _by_tenant(by_node[node]) for node in sorted(by_node, key=lambda n: n or "")},
        any(answer.rounded for answer in answers),
    )


async def add_up_requests(group: SourceGroup, wanted: RequestFilter) -> Totals:
    """From history if there is a range. Otherwise, or with none, each source's newest requests."""

    async def ask(source: Source) -> HistorySummary | Timelines:
        if wanted.has_range and source.keeps_history:
            return await source.summary(wanted)
        return await source.requests(limit=MAX_LISTED, **wanted._asdict())

    answers = await group.ask(ask)
    totals = Totals(group.labels)
    summaries = [answer for answer in answers if isinstance(answer, HistorySummary)]
    for run in _distinct_runs(run for summary in summaries for run in summary.nodes):
        totals.add_run(run)
    for summary in summaries:
        totals.note_oldest(summary.oldest_at)
    listed = distinct(one for answer in answers if isinstance(answer, list) for one in answer)
    for one in reversed(listed):
        totals.add_request(one.value)
    return totals


def _distinct_runs(runs: Iterable[Run]) -> list[Run]:
    """Nodes that share a state folder each report the runs that have ended."""
    kept: dict[str, Run] = {}
    for run in runs:
        # Merged totals have no id. Two folders would hardly give the same figures.
        key = run.node_id or repr(run)
        kept[key] = max(kept.get(key, run), run, key=lambda one: one.requests)
    return list(kept.values())


def _by_tenant(rows: Iterable[Usage]) -> list[Usage]:
    """The largest user first, as a node has them."""
    sums: dict[str | None, Usage] = {}
    for row in rows:
        if (so_far := sums.get(row.tenant)) is not None:
            row = Usage(row.tenant, *add_amounts(astuple(so_far)[1:], astuple(row)[1:]))
        sums[row.tenant] = row
    return sorted(
        sums.values(),
        key=lambda row: (row.gpu_seconds or 0, row.output_tokens or 0, row.requests),
        reverse=True,
    )
