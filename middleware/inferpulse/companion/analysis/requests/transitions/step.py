"""The tokens of a whole step, for all of its requests at once."""

from collections.abc import Iterable

from inferpulse.companion.analysis.requests.record import Context, Record
from inferpulse.companion.analysis.requests.sequence import Stage
from inferpulse.companion.analysis.requests.transitions import engine
from inferpulse.schema.intervals import LONG_GAP_S


def tokens(context: Context, at: float, counts: Iterable[tuple[Record, int, int]]) -> None:
    """The same as `engine.tokens` for each (record, sequence, tokens).

    Most of a step's sequences had their last token in the step before, so they share one gap, which
    is judged and counted once. First tokens and long gaps take the slow path."""
    decoding = Stage.DECODE
    # Of the present run of sequences that are alike.
    since, size, gap, is_short, alike = at, 0, 0.0, False, 0
    for record, index, count in counts:
        reports, progress = record.engine, record.progress
        sequence = reports.sequences.get(index)
        if sequence is None or sequence.stage is not decoding:
            engine.tokens(record, at, index, count)
            continue
        if sequence.last_token_at != since or count != size:
            if alike:
                context.observe_token_gap(gap, size, alike)
            since, size, alike = sequence.last_token_at, count, 0
            gap = at - since
            is_short = 0 <= gap < LONG_GAP_S
        total = sequence.output_tokens + count
        if (
            is_short
            and gap <= sequence.longest_gap_s
            and at < progress.due
            and not (sequence.preempted or sequence.aborted)
            and not 0 < sequence.context_warning_at <= total
        ):
            alike += 1
            sequence.last_token_at, sequence.output_tokens = at, total
            reports.tokens += count
            progress.engine_updates += 1
            progress.sequence = sequence
        else:
            engine.tokens(record, at, index, count)
    if alike:
        context.observe_token_gap(gap, size, alike)
