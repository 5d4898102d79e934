"""The sequences in an engine's present step, and each one's share of the steps so far.

A decoding sequence's share is linear in its tokens and its context, so a step only adds to four
running totals. A sequence takes its part of them when it changes, whatever the batch's size.
"""

from dataclasses import dataclass

from inferpulse.companion.analysis.steps.account import EngineSequence
from inferpulse.schema.engine import TokenKind
from inferpulse.schema.step_model import Curve, Work, attention_pairs


@dataclass(slots=True)
class _Decoding:
    sequences: int = 0
    tokens: int = 0
    # Less the step's number for each, as in `EngineSequence.context`.
    context: int = 0

    def add(self, sequence: EngineSequence, sign: int) -> None:
        self.sequences += sign
        self.tokens += sign * sequence.new_tokens
        self.context += sign * sequence.context


def prompt_weight(curve: Curve, work: Work, new_tokens: int, context: int) -> float:
    """In proportion to what those tokens add to a step of that work."""
    pairs = attention_pairs(new_tokens, context)
    if per_token := curve.for_tokens(work.tokens) / work.tokens:
        return per_token * new_tokens + curve.per_pair * pairs
    return Work(new_tokens, pairs=pairs).size


class Batch:
    def __init__(self) -> None:
        # Of steps that decoded.
        self._number = 0
        self._decodes = True
        self._prefills: dict[EngineSequence, None] = {}
        self._decoding = _Decoding()
        self._by_tenant: dict[str | None, _Decoding] = {}
        # Seconds for each sequence, new token and context token, and the last times step number.
        self._totals = (0.0, 0.0, 0.0, 0.0)

    def __len__(self) -> int:
        return self._decoding.sequences + len(self._prefills)

    @property
    def computed(self) -> int:
        """The sequences that the step computes."""
        return self._decodes * self._decoding.sequences + len(self._prefills)

    def hold_decoding(self, hold: bool) -> None:
        """For an engine that runs prompts in steps of their own."""
        self._decodes = not hold

    @property
    def has_media(self) -> bool:
        return any(sequence.kind == "media" for sequence in self._prefills)

    def context_of(self, sequence: EngineSequence) -> int:
        return sequence.context + (self._number if sequence.kind == "decode" else 0)

    def set(self, sequence: EngineSequence, new_tokens: int, context: int, kind: TokenKind) -> None:
        """With no new tokens, it leaves the batch."""
        self.update_share(sequence)
        if sequence.new_tokens:
            self._count(sequence, -1)
        sequence.new_tokens, sequence.kind, sequence.totals = new_tokens, kind, self._totals
        sequence.context = context - (self._number if kind == "decode" else 0)
        if new_tokens:
            self._count(sequence, 1)

    def work(self) -> tuple[Work, Work]:
        """Of the whole step, and of its decoding sequences alone."""
        decoding = self._decoding if self._decodes else _Decoding()
        context = decoding.context + decoding.sequences * self._number
        decode = Work(decoding.tokens, decoding.sequences, context)
        if not (prefills := self._prefills):
            return decode, decode
        tokens = decode.tokens + sum(sequence.new_tokens for sequence in prefills)
        pairs = sum(attention_pairs(sequence.new_tokens, sequence.context) for sequence in prefills)
        return Work(tokens, self.computed, context, pairs, len(prefills)), decode

    def prefill_shares(self, curve: Curve, work: Work) -> list[tuple[EngineSequence, float]]:
        """How the time that its prompts add to a step divides among them."""
        sequences = list(self._prefills)
        weights = [prompt_weight(curve, work, m.new_tokens, m.context) for m in sequences]
        total = sum(weights)
        return [
            (sequence, weight / total) for sequence, weight in zip(sequences, weights, strict=True)
        ]

    def largest_holder(self, *, of_kv: bool) -> str | None:
        """The tenant with the most sequences in the step, or with the most tokens cached."""
        held = {
            tenant: own.context + own.sequences * self._number if of_kv else own.sequences
            for tenant, own in self._by_tenant.items()
        }
        for sequence in self._prefills:
            tenant, size = sequence.account.tenant, sequence.context + sequence.new_tokens
            held[tenant] = held.get(tenant, 0) + (size if of_kv else 1)
        return max(held, key=held.__getitem__, default=None)

    def finish_step(
        self,
        curve: Curve,
        decode: Work,
        decode_s: float,
        prefill_s: list[tuple[EngineSequence, float]],
        other_s: float,
    ) -> None:
        """Shares out the step's time, and moves each sequence on to the next step. `other_s` is
        split evenly, and so is the fixed cost in `decode_s`."""
        per_token = per_context = 0.0
        if decode.sequences and (whole := curve.seconds(decode)) > 0:
            per_token = decode_s / whole * curve.for_tokens(decode.tokens) / decode.tokens
            per_context = decode_s / whole * curve.per_context_token
        fixed_s = decode_s - per_token * decode.tokens - per_context * decode.context
        each = (fixed_s + other_s) / self.computed
        if self._decodes:
            even, token, context, numbered = self._totals
            self._totals = (
                even + each,
                token + per_token,
                context + per_context,
                numbered + per_context * self._number,
            )
            self._number += 1
        for sequence, seconds in prefill_s:
            sequence.seconds += each + seconds
            sequence.context += sequence.new_tokens

    def update_share(self, sequence: EngineSequence) -> None:
        """Brings `sequence.seconds` up to date."""
        if sequence.new_tokens and sequence.kind == "decode":
            now, then = self._totals, sequence.totals
            sequence.seconds += (
                (now[0] - then[0])
                + (now[1] - then[1]) * sequence.new_tokens
                + (now[2] - then[2]) * sequence.context
                + (now[3] - then[3])
            )
            sequence.totals = now

    def _count(self, sequence: EngineSequence, sign: int) -> None:
        if sequence.kind != "decode":
            if sign > 0:
                self._prefills[sequence] = None
            else:
                del self._prefills[sequence]
            return
        self._decoding.add(sequence, sign)
        own = self._by_tenant.setdefault(sequence.account.tenant, _Decoding())
        own.add(sequence, sign)
        if not own.sequences:
            del self._by_tenant[sequence.account.tenant]
