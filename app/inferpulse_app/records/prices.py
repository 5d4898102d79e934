"""Prices as people type them, and what a row of usage costs."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple, Self

from inferpulse.parsing.values import unquote
from inferpulse.schema.usage import IdleRow, Usage, UsageRow

_PAIR = re.compile(r"(input|cached|output|gpu_hour)=[$€£]?([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)")
_MILLIONTH = Decimal("0.000001")


class Prices(NamedTuple):
    """For a million tokens, and for an hour. `None` is not charged for."""

    input: Decimal | None = None
    cached: Decimal | None = None
    output: Decimal | None = None
    gpu_hour: Decimal | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        prices: dict[str, Decimal] = {}
        words = re.sub(r"\s*=\s*", "=", unquote(text).lower()).replace("gpu-", "gpu_")
        for pair in re.findall(r"[^,;\s]+", words) or [""]:
            if (found := _PAIR.fullmatch(pair)) is None:
                raise ValueError("prices such as input=2,cached=0.2,output=10,gpu_hour=4")
            if prices.setdefault(found[1], Decimal(found[2])) != Decimal(found[2]):
                raise ValueError(f"one price for {found[1]}")
        return cls(**{"cached": prices.get("input"), **prices})

    def apply(self, usage: Usage) -> bool:
        """Gives each row its `cost`. Returns whether an amount that has a price was not known."""
        is_short = False
        for row in usage.tenants:
            parts = self._parts(row)
            row.cost = _known_sum(parts)
            is_short |= None in parts or bool(row.uncounted_requests and any(self[:3]))
        for idle in usage.idle:
            idle.cost = _known_sum(self._gpu_part(idle))
        return is_short

    def _parts(self, row: UsageRow) -> list[Decimal | None]:
        """Cached tokens are among the input. Where their number is not known, none is taken."""
        parts, cached = self._gpu_part(row), row.cached_tokens or 0
        if self.cached is not None:
            inputs = row.input_tokens
            fresh = None if inputs is None else max(inputs - cached, 0) * (self.input or 0)
            parts.append(None if fresh is None else (fresh + cached * self.cached) * _MILLIONTH)
        # With none uncounted, there is no output count only because they were embeddings.
        outputs = row.output_tokens if row.uncounted_requests else row.output_tokens or 0
        if self.output is not None:
            parts.append(None if outputs is None else outputs * self.output * _MILLIONTH)
        return parts

    def _gpu_part(self, row: UsageRow | IdleRow) -> list[Decimal | None]:
        if self.gpu_hour is None:
            return []
        seconds = row.gpu_seconds
        return [None if seconds is None else Decimal(str(seconds)) * self.gpu_hour / 3600]


def _known_sum(parts: Iterable[Decimal | None]) -> float | None:
    known = [part for part in parts if part is not None]
    return round(float(sum(known)), 6) if known else None
