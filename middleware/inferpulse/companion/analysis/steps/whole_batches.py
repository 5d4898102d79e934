"""Turns `Engine.step(batch=...)`, which lists a whole batch, into the changes that a rank takes."""

import math
from collections.abc import Callable
from typing import NamedTuple

from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.steps.account import Account
from inferpulse.companion.analysis.steps.rank import Rank
from inferpulse.companion.analysis.steps.split import Clocks
from inferpulse.schema.engine import Blocked, Change, TokenKind

# More new tokens than this are a prompt's, even if its length was not reported.
MAX_DRAFT_TOKENS = 16
_KV_FULL = 0.9


class Row(NamedTuple):
    record: Record | None
    new_tokens: int
    context: int


class WholeBatch(NamedTuple):
    ended_at: float
    seconds: float | None
    rows: list[Row]
    on_loop: bool
    # After the step.
    waiting: int | None
    slots: int | None
    kv_usage: float | None


class WholeBatches:
    def __init__(self, rank: Rank, account_of: Callable[[Record | None], Account]) -> None:
        self._rank = rank
        self._account_of = account_of
        self._was_waiting = False

    def apply(self, step: WholeBatch, clocks: Clocks) -> None:
        rank, keyed = self._rank, _with_keys(step.rows)
        rank.shares_loop = step.on_loop
        start = self._start_of(step, keyed)
        changes: list[Change] = []
        for key, sequence in list(rank.sequences.items()):
            if key in keyed:
                continue
            record = sequence.account.record
            # One that is only left out of this step still waits for it.
            if record is None or record.ended_at is not None:
                rank.remove(key, start)
            elif sequence.new_tokens:
                changes.append((key, 0, 0, sequence.kind))
        for key, row in keyed.items():
            if key not in rank.sequences:
                self._add(key, row.record, start)
            sequence, kind = rank.sequences[key], _kind_of(row)
            before = sequence.new_tokens, rank.batch.context_of(sequence), sequence.kind
            if kind != "decode" or before != (row.new_tokens, row.context, kind):
                changes.append((key, row.new_tokens, row.context, kind))
        if keyed:
            rank.begin_step(start, changes, self._why_blocked(step, changes))
            rank.end_step(step.ended_at, clocks)
        self._was_waiting = bool(step.waiting)

    def _add(self, key: object, record: Record | None, start: float) -> None:
        account = self._account_of(record)
        queued_at = start if record is None or account.sequences else record.engine.queued_at
        self._rank.add(key, account, min(queued_at, start))
        if record is not None:
            account.prompt_tokens = record.input_tokens

    def _start_of(self, step: WholeBatch, keyed: dict[object, Row]) -> float:
        """The end of the step before, unless the engine has been idle since."""
        rank, end = self._rank, step.ended_at
        if any(row.record and key in rank.sequences for key, row in keyed.items()):
            if rank.lost_since is None:
                return rank.logged_until
        elif step.seconds is None and (known := [row.record for row in step.rows if row.record]):
            return min(end, *map(_available_at, known))
        if step.seconds is not None:
            return end - step.seconds
        return rank.logged_until if keyed.keys() & rank.sequences and not rank.lost_since else end

    def _why_blocked(self, step: WholeBatch, changes: list[Change]) -> Blocked | None:
        """Judged from the load, which is all that such an engine says."""
        if not (step.waiting or self._was_waiting):
            return None
        if step.slots is not None and len(step.rows) >= step.slots:
            return "batch_full"
        if step.kv_usage is not None and step.kv_usage >= _KV_FULL:
            return "kv_full"
        has_prefill = any(tokens and kind != "decode" for _, tokens, _, kind in changes)
        return None if has_prefill or not (step.waiting and self._was_waiting) else "other"


def _with_keys(rows: list[Row]) -> dict[object, Row]:
    """A request with several sequences is listed once for each."""
    keyed: dict[object, Row] = {}
    counts: dict[str | None, int] = {}
    for row in rows:
        request_id = None if row.record is None else row.record.id
        counts[request_id] = count = counts.get(request_id, 0) + 1
        keyed[request_id, count] = row
    return keyed


def _kind_of(row: Row) -> TokenKind:
    if row.new_tokens > MAX_DRAFT_TOKENS or row.context == 0:
        return "prefill"
    sequences = () if row.record is None else list(row.record.engine.sequences.values())
    in_prompt = sequences and all(row.context < (one.prompt_tokens or 0) - 1 for one in sequences)
    return "prefill" if in_prompt else "decode"


def _available_at(record: Record) -> float:
    """The latest time that is known to come before its first step."""
    times = record.engine.prefill_at, record.engine.queued_at, record.http.admitted_at
    return next((at for at in times if at is not None and at < math.inf), record.received_at)
