"""Takes the reports that engines have queued, and applies each to its rank."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from inferpulse.steps.account import EngineSequence
from inferpulse.steps.accounts import Accounts
from inferpulse.steps.log import PeerRequest, StepLog
from inferpulse.steps.model import StepTimeModel
from inferpulse.steps.rank import Rank
from inferpulse.steps.split import Clocks
from inferpulse.steps.whole_batches import WholeBatch, WholeBatches

# Whole batches wait as rows, and this many may. A batch itself is about as large as a few.
_MAX_WAITING_ROWS = 200_000
_ROWS_PER_BATCH = 4


class Ranks:
    """`apply_reports` and `sequences` are for one thread at a time. The rest is safe on any."""

    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._ranks: dict[int, Rank] = {}
        self._logs: dict[int, StepLog] = {}
        # `None` in place of a batch that was lost.
        self._batches: deque[tuple[int, WholeBatch | None]] = deque()
        self._rows_added = self._rows_taken = 0
        self._lost: set[int] = set()
        self._readers: dict[int, WholeBatches] = {}

    def all(self) -> list[Rank]:
        return list(self._ranks.values())

    def models(self) -> list[StepTimeModel]:
        return [rank.model for rank in self.all()]

    def describe(self) -> dict[str, Any]:
        """`steps` in `/pulse/state`."""
        ranks = self.all()
        errors = [error for rank in ranks if (error := rank.model.error) is not None]
        return {
            "logged": sum(rank.steps for rank in ranks) if ranks else None,
            "busy_s": sum(rank.busy_s for rank in ranks) if ranks else None,
            "model_error_ratio": max(errors, default=None),
            "losses": sum(rank.times_lost for rank in ranks) if ranks else None,
        }

    def log_for(self, number: int) -> StepLog:
        return self._logs.get(number) or self._logs.setdefault(number, StepLog())

    def add_batch(self, number: int, batch: WholeBatch | None) -> None:
        """`None` is a step whose batch is not known."""
        if batch is not None and self._rows_added - self._rows_taken < _MAX_WAITING_ROWS:
            rows = len(batch.rows) + _ROWS_PER_BATCH
            self._rows_added += rows
            self._lost.discard(number)
            self._batches.append((number, batch))
        elif number not in self._lost:
            self._lost.add(number)
            self._batches.append((number, None))

    def apply_reports(self, now: float, clocks: Clocks) -> None:
        """An error leaves that rank's log lost, and is raised."""
        for number, log in list(self._logs.items()):
            rank = self._rank(number, reports_step_start=True)
            try:
                self._apply(rank, log._take(), now, clocks)
            except Exception:
                log.lose()
                raise
        for _ in range(len(self._batches)):
            number, batch = self._batches.popleft()
            rank = self._rank(number, reports_step_start=False)
            if batch is None:
                rank.lose(now)
                continue
            self._rows_taken += len(batch.rows) + _ROWS_PER_BATCH
            if (reader := self._readers.get(number)) is None:
                reader = self._readers[number] = WholeBatches(rank, self._accounts.of_record)
            reader.apply(batch, clocks)

    def sequences(self) -> list[EngineSequence]:
        return [sequence for rank in self.all() for sequence in rank.sequences.values()]

    def _rank(self, number: int, *, reports_step_start: bool) -> Rank:
        if number not in self._ranks:
            self._ranks[number] = Rank(
                number, self._accounts.charge, reports_step_start=reports_step_start
            )
        return self._ranks[number]

    def _apply(self, rank: Rank, reports: Iterable[Any], now: float, clocks: Clocks) -> None:
        for report in reports:
            match report:
                case "ended", at:
                    rank.end_step(at, clocks)
                case "began", at, changes, blocked, prefill_only:
                    rank.begin_step(at, changes, blocked, prefill_only=prefill_only)
                case "queued", key, request, at, prompt_tokens if key not in rank.sequences:
                    if isinstance(request, PeerRequest):
                        account = self._accounts.of_peer(request)
                    else:
                        account = self._accounts.of_record(request._record)
                    if prompt_tokens is not None:
                        account.prompt_tokens = max(prompt_tokens, account.prompt_tokens or 0)
                    rank.add(key, account, at)
                case "removed", key, at:
                    rank.remove(key, at)
                case ("lost",):
                    rank.lose(now)
                case "restart", kept:
                    for key in rank.sequences.keys() - kept:
                        rank.remove(key, now)
