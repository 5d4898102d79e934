"""Usage, as a table or as CSV."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from inferpulse.schema.usage import AMOUNTS, IDLE_DIMENSIONS, IdleRow, Usage, UsageRow
from inferpulse_app.exits import printable
from inferpulse_app.sources.totals import UsageTotals
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, heading, labelled, line, table

NO_USAGE = "There is no usage to show."
ROUNDED = (
    "An end of the range, or of a day, falls inside an old total whose requests are no longer "
    "kept. That total is counted whole, at its first request."
)
COST_IS_SHORT = "Some amounts that have a price are not known, and the cost leaves them out."
_COUNTS = ("REQUESTS", "UNCOUNTED", "INPUT", "OUTPUT", "CACHED")
# A spreadsheet would run the first as a formula, and change the second into a number or a date.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER_OR_DATE = re.compile(r"(?![1-9]\d{0,14}\Z)[.$]?\d[\d\s.,:/%eE+-]*")


class Columns(NamedTuple):
    by: Sequence[str]
    has_cost: bool

    def lines(self, totals: UsageTotals) -> Iterator[Text]:
        header = *_COUNTS, *self._time_header(), *map(str.upper, self.by)
        align = ">" * (len(header) - len(self.by)) + "<" * len(self.by)
        if rows := totals.whole.tenants:
            yield from table(header, map(self._cells, rows), align)
            yield from self._total_cost(totals.whole)
        if len(totals.by_node) > 1:
            by_node = [
                [node or ("(merged)", "dim"), *self._cells(row)]
                for node, usage in totals.by_node.items()
                for row in usage.tenants
            ]
            yield from heading("By node")
            yield from table(("NODE", *header), by_node, f"<{align}")
        yield from self._idle_lines(totals.whole)

    def receipt(self, usage: Usage, path: Path) -> Iterator[Text]:
        """For when the rows have gone to a file."""
        yield line(f"Wrote {values.pluralize(len(usage.tenants), 'row')} to {path}.")
        yield from self._total_cost(usage)
        yield from self._idle_lines(usage)

    def csv(self, usage: Usage, line_end: str) -> str:
        """What is not known is an empty cell."""
        plain = csv.writer(output := io.StringIO(), lineterminator=line_end)
        # Some spreadsheets split a row at semicolons.
        quoted = csv.writer(output, lineterminator=line_end, quoting=csv.QUOTE_NONNUMERIC)
        amounts = [*AMOUNTS, *["cost"] * self.has_cost]
        plain.writerow([*self.by, *amounts])
        for row in usage.tenants:
            names = [_csv_name(name, getattr(row, name) or "") for name in self.by]
            figures = (getattr(row, name) for name in amounts)
            # As a float, a small one would be written with an exponent.
            cells = (Decimal(repr(n)) if isinstance(n, float) and n < 1e-4 else n for n in figures)
            (quoted if any(";" in name for name in names) else plain).writerow([*names, *cells])
        return output.getvalue()

    def _idle_lines(self, usage: Usage) -> Iterator[Text]:
        if usage.idle:
            by = [name for name in self.by if name in IDLE_DIMENSIONS]
            header = self._time_header()
            rows = ([*self._time_cells(row), *_names(row, by)] for row in usage.idle)
            yield from heading("Idle", "no tenant is charged for it")
            yield from table(
                (*header, *map(str.upper, by)), rows, ">" * len(header) + "<" * len(by)
            )

    def _total_cost(self, usage: Usage) -> Iterator[Text]:
        if costs := [row.cost for row in usage.tenants if isinstance(row.cost, float)]:
            yield from (line(), labelled("Cost", f"{_money(sum(costs))} in all"))

    def _time_header(self) -> list[str]:
        return ["GPU SECONDS", "JOULES", *["COST"] * self.has_cost]

    def _cells(self, row: UsageRow) -> list[Part]:
        return [
            *map(values.count, (row.requests, row.uncounted_requests)),
            *map(values.count, (row.input_tokens, row.output_tokens, row.cached_tokens)),
            *self._time_cells(row),
            *_names(row, self.by),
        ]

    def _time_cells(self, row: UsageRow | IdleRow) -> list[Part]:
        seconds = values.UNKNOWN if row.gpu_seconds is None else f"{row.gpu_seconds:,.2f}"
        cost = _money(row.cost) if isinstance(row.cost, float) else values.UNKNOWN
        return [seconds, values.count(row.energy_joules), *[cost] * self.has_cost]


def _names(row: UsageRow | IdleRow, by: Sequence[str]) -> list[Part]:
    return [getattr(row, name) or (f"(no {name})", "dim") for name in by]


def _money(cost: float) -> str:
    return f"{cost:,.4f}"


def _csv_name(dimension: str, name: str) -> str:
    return name if dimension in ("day", "month") else _as_text(printable(name))


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) or _NUMBER_OR_DATE.fullmatch(cell) else cell
