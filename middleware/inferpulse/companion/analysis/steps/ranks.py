"""Holds each engine's ranks, and applies to them the steps that have been reported."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import msgspec

from inferpulse.companion.analysis.cache.caches import Asker, Caches, RankId
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.steps.account import EngineSequence
from inferpulse.companion.analysis.steps.accounts import Accounts
from inferpulse.companion.analysis.steps.rank import Rank
from inferpulse.companion.analysis.steps.receiver import BoundSequences, StepReceiver, Waiting
from inferpulse.companion.analysis.steps.split import Clocks
from inferpulse.companion.analysis.steps.whole_batches import WholeBatch, WholeBatches
from inferpulse.schema.cache import CacheReport, LookedUp

# The id of an engine that several workers feed. Any other engine has its worker's.
SHARED = ""
# Whole batches wait as rows, and this many may. A batch itself is about as large as a few.
_MAX_WAITING_ROWS = 200_000
_ROWS_PER_BATCH = 4
# A shared engine's report of a sequence can overtake the worker that sent the sequence.
_BOUND_WAIT_S = 0.25

FindRecord = Callable[[str], Record | None]


class Ranks:
    """`apply_reports` and `sequences` are for one thread at a time. The rest is safe on another."""

    def __init__(self, accounts: Accounts) -> None:
        self.bound: defaultdict[str, BoundSequences] = defaultdict(BoundSequences)
        self._accounts = accounts
        self._ranks: dict[RankId, Rank] = {}
        self._receivers: dict[RankId, StepReceiver] = {}
        # `None` in place of a batch that was lost.
        self._batches: deque[tuple[RankId, WholeBatch | None]] = deque()
        self._rows_added = self._rows_taken = 0
        self._lost: set[RankId] = set()
        self._readers: dict[RankId, WholeBatches] = {}
        # Engines whose worker has gone, and what those that have been dropped had added up to.
        self._gone: deque[str] = deque()
        self._earlier_steps, self._earlier_busy_s = 0, 0.0

    def all(self) -> list[Rank]:
        return list(self._ranks.values())

    def of_engine(self, engine: str) -> list[Rank]:
        return [rank for rank in self.all() if rank.engine == engine]

    def source_of(self, rank: Rank) -> str | None:
        """The worker through which it reports."""
        receiver = self._receivers.get((rank.engine, rank.number))
        return rank.engine if receiver is None else receiver.source

    @property
    def busy_s(self) -> float | None:
        busy_s = self._earlier_busy_s + sum(rank.busy_s for rank in self.all())
        return busy_s if self._ranks or busy_s else None

    def describe(self) -> dict[str, Any]:
        """`steps` in `/pulse/state`."""
        ranks = self.all()
        errors = [error for rank in ranks if (error := rank.model.error) is not None]
        return {
            "logged": self._earlier_steps + sum(rank.steps for rank in ranks) if ranks else None,
            "busy_s": self.busy_s,
            "model_error_ratio": max(errors, default=None),
            "losses": sum(rank.times_lost for rank in ranks) if ranks else None,
        }

    def receiver_for(self, rank: RankId) -> StepReceiver:
        if (receiver := self._receivers.get(rank)) is None:
            receiver = self._receivers[rank] = StepReceiver(self.bound[rank[0]])
        return receiver

    def add_batch(self, rank: RankId, batch: WholeBatch | None) -> None:
        """`None` is a step whose batch is not known."""
        if batch is not None and self._rows_added - self._rows_taken < _MAX_WAITING_ROWS:
            self._rows_added += len(batch.rows) + _ROWS_PER_BATCH
            self._lost.discard(rank)
            self._batches.append((rank, batch))
        elif rank not in self._lost:
            self._lost.add(rank)
            self._batches.append((rank, None))

    def lose(self, engine: str) -> None:
        """Some of its reports are missing."""
        for rank in [rank for rank in [*self._ranks, *self._receivers] if rank[0] == engine]:
            if rank in self._receivers:
                self._receivers[rank].lose()
            else:
                self.add_batch(rank, None)

    def drop(self, engine: str) -> None:
        """Once its last reports have been applied."""
        self._gone.append(engine)

    def apply_reports(self, now: float, clocks: Clocks, find: FindRecord, caches: Caches) -> None:
        """An error leaves that rank's log lost, and is raised."""
        gone = [self._gone.popleft() for _ in range(len(self._gone))]
        caches.apply_noted()
        for rank_id, receiver in list(self._receivers.items()):
            rank, waiting = self._rank(rank_id, reports_step_start=True), receiver.waiting
            try:
                while waiting and self._apply(rank, waiting[0], now, clocks, find, caches):
                    waiting.popleft()
            except Exception:
                waiting.clear()
                receiver.lose()
                raise
        for _ in range(len(self._batches)):
            rank_id, batch = self._batches.popleft()
            rank = self._rank(rank_id, reports_step_start=False)
            if batch is None:
                rank.lose(now)
                continue
            self._rows_taken += len(batch.rows) + _ROWS_PER_BATCH
            if (reader := self._readers.get(rank_id)) is None:
                reader = self._readers[rank_id] = WholeBatches(rank, self._accounts.of_record)
            caches.apply_noted()  # its lookups may have arrived with it, just now
            reader.apply(batch, clocks)
        for engine in gone:
            self._forget(engine, now)
            caches.drop(engine)

    def sequences(self) -> list[EngineSequence]:
        return [sequence for rank in self.all() for sequence in rank.sequences.values()]

    def _rank(self, rank_id: RankId, *, reports_step_start: bool) -> Rank:
        if rank_id not in self._ranks:
            self._ranks[rank_id] = Rank(
                rank_id[1],
                self._accounts.charge,
                reports_step_start=reports_step_start,
                engine=rank_id[0],
            )
        return self._ranks[rank_id]

    def _forget(self, engine: str, now: float) -> None:
        self.bound.pop(engine, None)
        for rank in self.of_engine(engine):
            for key in list(rank.sequences):
                rank.remove(key, now)
            self._earlier_steps += rank.steps
            self._earlier_busy_s += rank.busy_s
            for table in (self._ranks, self._receivers, self._readers):
                table.pop((engine, rank.number), None)

    def _apply(
        self,
        rank: Rank,
        waiting: Waiting,
        now: float,
        clocks: Clocks,
        find: FindRecord,
        caches: Caches,
    ) -> bool:
        """Returns false if the report has to wait."""
        report, offset, bound = waiting
        match report:
            case float():
                rank.end_step(report + offset, clocks)
            case "began", at, changes, blocked, prefill_only:
                caches.apply_noted()
                rank.begin_step(at + offset, changes, blocked, prefill_only=prefill_only)
            case "launched", began, returned:
                rank.note_launch(began + offset, returned + offset)
            case "queued", key, at, prompt_tokens, is_exact if key not in rank.sequences:
                at += offset
                if bound is None and rank.engine == SHARED:
                    bound = self.bound[SHARED].take(key)
                    if bound is None and now - at < _BOUND_WAIT_S:
                        return False
                account = self._accounts.of_record(find(bound.request) if bound else None)
                if prompt_tokens is not None:
                    account.prompt_tokens = max(prompt_tokens, account.prompt_tokens or 0)
                # An engine takes arrivals in between steps.
                at = at if is_exact or bound is None else min(bound.at, at)
                rank.add(key, account, at, bound.prompt if bound else 0)
            case "cache", fields:
                one: CacheReport = msgspec.convert(fields, CacheReport)
                one.at += offset
                caches.apply((rank.engine, rank.number), one, _asker(rank, one))
            case "removed", key, at:
                rank.remove(key, at + offset)
            case ("lost",):
                rank.lose(now)
                caches.lose((rank.engine, rank.number), now)
            case "restart", kept:
                for key in rank.sequences.keys() - kept:
                    rank.remove(key, now)
        return True


def _asker(rank: Rank, report: CacheReport) -> Asker:
    if not (sequence := isinstance(report, LookedUp) and rank.sequences.get(report.key)):
        return Asker()
    return Asker(sequence.account.record, sequence.account.tenant, sequence.place, sequence.prompt)
