"""A request's record, as admission reads it."""

import math

from inferpulse.admission.ticket import Progress, Prompt
from inferpulse.requests.record import Record


class RecordProgress(Progress):
    def __init__(self, record: Record) -> None:
        self._record = record

    def prompt(self) -> Prompt:
        record, computed = self._record, None
        if (first := record.engine.sequences.get(0)) is not None:
            computed = first.computed_tokens
        return Prompt(record.input_tokens, record.cached_tokens, computed)

    def scheduled_at(self) -> float | None:
        return at if (at := self._record.engine.prefill_at) < math.inf else None

    def first_token_at(self) -> float | None:
        return self._record.first_token_at

    def outputs(self) -> int:
        record = self._record
        return record.engine.tokens or record.response.output_tokens or record.response.chunks

    def is_done(self) -> bool:
        engine = self._record.engine
        return self._record.outcome is not None or bool(engine.sequences and not engine.active)
