"""Answers about the requests and steps that are in memory."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.api.trace import TraceEvent, step_events
from inferpulse.companion.store import database
from inferpulse.companion.store.query.reader import Reader, Tables
from inferpulse.companion.store.query.requests import Page, search
from inferpulse.companion.store.query.selection import Search
from inferpulse.companion.store.rows import Row, add_rows, row_from
from inferpulse.schema.timeline import IN_FLIGHT, Timeline
from inferpulse.schema.usage import AMOUNTS, UsageBuilder, UsageRow

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion

_TIMELINES_AT_ONCE = 32


class RecentRequests:
    def __init__(self, companion: "Companion") -> None:
        self._bus = companion.bus
        self._node = companion.identity
        self._requests = companion.requests
        self._attribution = companion.attribution
        # For long answers, which must not hold up the state or a scrape.
        self._executor = ThreadPoolExecutor(1, "inferpulse-recent")

    @property
    def has_every_tenant(self) -> bool:
        return not self._attribution.usage.has_overflowed

    def our_id(self, any_id: str) -> str:
        return any_id if (record := self._requests.find(any_id)) is None else record.id

    async def find(self, any_id: str) -> Timeline | None:
        if (record := self._requests.find(any_id)) is None:
            return None
        return (await self._attribution.run(self._attribution.timelines, [record], True))[0]

    async def search(self, wanted: Search) -> Page:
        return await asyncio.wrap_future(self._executor.submit(self.search_with, Reader(), wanted))

    def search_with(self, reader: Reader, wanted: Search) -> Page:
        """In memory, and in the reader's tables. Blocks."""
        records = {record.id: record for record in self._candidates(wanted)}

        def timelines(rows: Sequence[Row]) -> list[Timeline]:
            chosen, step = [records[row.columns.id] for row in rows], _TIMELINES_AT_ONCE
            parts = (chosen[start : start + step] for start in range(0, len(chosen), step))
            return [one for some in parts for one in self._attribution.timelines(some, False)]

        with closing(database.temporary()) as db:
            add_rows(db, [self._row(record) for record in records.values()], with_usage=False)
            reader.tables.append(Tables(Path("memory"), db, is_memory=True, timelines=timelines))
            return search(reader, wanted)

    async def usage(self, tenant: str | None, by: Sequence[str]) -> list[UsageRow]:
        """Since the node started, by tenant or node."""
        await self._attribution.run(self._attribution.catch_up)
        builder = UsageBuilder(by)
        for name, row in self._attribution.usage.rows().items():
            if tenant in (None, name) and (row.requests or row.gpu_seconds):
                key = tuple(name if one == "tenant" else self._node.name for one in by)
                builder.add_used(key, [getattr(row, amount) for amount in AMOUNTS])
        return builder.build().tenants

    async def step_trace(self, since: float) -> list[TraceEvent]:
        """The logged steps that ended after that Unix time."""
        steps = await self._attribution.run(self._attribution.recent_steps)
        events = step_events(steps, self._bus.unix_offset, since)
        return await asyncio.wrap_future(self._executor.submit(lambda: list(events)))

    def _candidates(self, wanted: Search) -> list[Record]:
        """The query chooses. This only spares it rows that cannot match."""
        named = wanted.any_id or wanted.client_id
        return [
            record
            for record in (self._requests.with_id(named) if named else self._requests.all())
            if (not wanted.ids or record.id in wanted.ids)
            and (not wanted.outcomes or (record.outcome or IN_FLIGHT) in wanted.outcomes)
        ]

    def _row(self, record: Record) -> Row:
        timeline = self._requests.brief_timeline(record)
        return row_from(timeline, IN_FLIGHT, (None, None), record.events.kept[0].seq, b"")
