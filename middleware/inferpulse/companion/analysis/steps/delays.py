"""Gives each moment of a request's life at most one cause. The first cause to claim it keeps it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.steps.account import Account, EngineSequence
from inferpulse.companion.analysis.steps.losses import Loss, LossLog
from inferpulse.companion.analysis.steps.rank import Losses, Rank
from inferpulse.companion.analysis.steps.tally import Tally
from inferpulse.schema.codes import DelayCause
from inferpulse.schema.intervals import LONG_GAP_S, SLOW_SEND_S, Interval

# A gap between outputs is a delay if it is this many times the request's usual gap.
_UNUSUAL_GAP = 3


@dataclass(slots=True)
class LoopLag:
    """How late one worker's event loop has been."""

    log: LossLog = field(default_factory=LossLog)
    # It has been late since then, and still was when its worker was last heard from.
    late_since: float | None = None
    heard_at: float = -math.inf


_NO_LAG = LoopLag()


class DelayInputs(NamedTuple):
    """What is known of the node at `now`."""

    now: float
    # By worker.
    loops: Mapping[str, LoopLag]
    # Of each engine that is in a long step or silent, what it has cost so far.
    unfinished: Mapping[Rank, Losses]

    def loop_of(self, record: Record) -> LoopLag:
        return self.loops.get(record.context.worker, _NO_LAG)


class DelayFinder:
    """Finds one request's delays from `start` to `end`, and adds them to `tally`."""

    def __init__(
        self, inputs: DelayInputs, tally: Tally, start: float, end: float, *, blames: bool
    ) -> None:
        """With `blames`, culprits are charged too. That must happen only once for each moment."""
        self._delay_inputs = inputs
        self._tally = tally
        self._blames = blames
        self._start, self._end = start, end
        self._unclaimed = [(start, end)] if start < end else []

    def find(
        self, record: Record, account: Account | None, sequences: list[EngineSequence]
    ) -> None:
        """Without a step log there are no `sequences`."""
        left_engine_at = record.engine.ended_at
        for phase in record.phases.waits:
            end = math.inf if phase.ended_at is None else phase.ended_at
            cause: DelayCause = "admission" if phase.name == "admission" else "preempted"
            self._claim([Loss(phase.started_at, end, cause)])
        for sequence in sequences:
            end = min(sequence.started_at, sequence.removed_at, left_engine_at)
            self._claim_for_engine(account, sequence.rank, sequence.queued_at, end, waiting=True)
        if record.http.stream and sequences:
            # The engine's tokens wait for the server and the client, whatever the engine does.
            apart = (
                sequence.decoding_at for sequence in sequences if not sequence.rank.shares_loop
            )
            self._claim(self._loop_lag(record), since=min(apart, default=math.inf))
            self._claim(self._slow_client(record))
        for sequence in sequences:
            end = min(sequence.removed_at, left_engine_at)
            self._claim_for_engine(account, sequence.rank, sequence.started_at, end, waiting=False)
        self._claim(self._loop_lag(record))
        self._claim(self._slow_client(record))
        if not sequences:
            self._claim(_unexplained(record, self._delay_inputs.now))

    def _claim(self, losses: Iterable[Loss], since: float = -math.inf) -> None:
        for loss in losses:
            for start, end in self._take(max(loss.start, since), loss.end):
                self._tally.add(loss, start, end)

    def _claim_for_engine(
        self, account: Account | None, rank: Rank, since: float, until: float, *, waiting: bool
    ) -> None:
        """All of that time is taken: where the log shows no loss, there was none."""
        kept, unfinished = rank.losses, self._delay_inputs.unfinished.get(rank)
        logs = [(one.waiting if waiting else one.running) for one in (kept, unfinished) if one]
        for start, end in self._take(since, until):
            for log in logs:
                losses = log.between(start, end)
                self._tally.add_from_engine(losses, start, end, account, self._blames)

    def _take(self, start: float, end: float) -> list[Interval]:
        """The parts of that time that nothing has claimed yet."""
        taken, left = [], []
        for free_start, free_end in self._unclaimed:
            first, last = max(start, free_start), min(end, free_end)
            if first >= last:
                left.append((free_start, free_end))
                continue
            taken.append((first, last))
            if free_start < first:
                left.append((free_start, first))
            if last < free_end:
                left.append((last, free_end))
        self._unclaimed = left
        return taken

    def _loop_lag(self, record: Record) -> Iterator[Loss]:
        loop = self._delay_inputs.loop_of(record)
        yield from loop.log.between(self._start, self._end, forgotten=False)
        if loop.late_since is not None:
            yield Loss(loop.late_since, self._delay_inputs.now, "server_busy")

    def _slow_client(self, record: Record) -> Iterator[Loss]:
        since, now = record.response.sending_since, self._delay_inputs.now
        yield from (Loss(*one, "slow_client") for one in record.response.slow_sends)
        if since is not None and now - since > SLOW_SEND_S:
            yield Loss(since, now, "slow_client")


def may_have_delays(record: Record, inputs: DelayInputs) -> bool:
    """A quick test for a request that has ended and is in no step log."""
    return bool(
        record.phases.waits
        or record.response.slow_sends
        or record.response.long_gaps
        or record.engine.sequences
        or record.outcome != "completed"
        or inputs.loop_of(record).late_since is not None
        or inputs.loop_of(record).log.last_end > record.received_at
    )


def _unexplained(record: Record, now: float) -> Iterator[Loss]:
    """With no step log, it can be seen that a request waited or stopped, but not why."""
    for phase in list(record.phases.listed):
        if phase.name == "queue":
            yield Loss(phase.started_at, phase.started_at + phase.duration(now), "unexplained")
    if (output := record.output_times()) is None:
        return
    gaps = list(output.long_gaps)
    short_gaps = output.outputs - 1 - len(gaps)
    short_s = output.last_at - output.first_at - sum(end - start for start, end in gaps)
    if short_gaps > 0:
        usual = max(short_s, 0) / short_gaps
    else:
        usual = min((end - start for start, end in gaps), default=0) if len(gaps) > 1 else 0
    until = min(record.received_at + record.duration(now), record.engine.ended_at)
    if (since := record.silent_since()) is not None and until - since >= LONG_GAP_S:
        gaps.append((since, until))
    for start, end in gaps:
        if end - start > _UNUSUAL_GAP * usual:
            yield Loss(start + usual, end, "unexplained")
