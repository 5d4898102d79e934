"""Each tenant's usage, as a table or as CSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from msgspec.structs import astuple
from rich.text import Text

from inferpulse_app.exits import printable
from inferpulse_app.records.schema import Usage
from inferpulse_app.sources.totals import UsageTotals
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, heading, table

_HEADER = ("REQUESTS", "UNCOUNTED", "INPUT", "OUTPUT", "CACHED", "GPU SECONDS", "JOULES", "TENANT")
# A spreadsheet would run the first as a formula, and change the second into a number or a date.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER_OR_DATE = re.compile(r"(?![1-9]\d{0,14}\Z)[.$]?\d[\d\s.,:/%eE+-]*")


def usage_lines(totals: UsageTotals) -> Iterator[Text]:
    if totals.tenants:
        yield from table(_HEADER, map(_cells, totals.tenants), ">>>>>>><")
    if len(totals.by_node) > 1:
        rows = [
            [node or ("(merged)", "dim"), *_cells(row)]
            for node, tenants in totals.by_node.items()
            for row in tenants
        ]
        yield from heading("By node")
        yield from table(("NODE", *_HEADER), rows, "<>>>>>>><")


def _cells(row: Usage) -> list[Part]:
    return [
        *map(values.count, (row.requests, row.uncounted_requests)),
        *map(values.count, (row.input_tokens, row.output_tokens, row.cached_tokens)),
        values.UNKNOWN if row.gpu_seconds is None else f"{row.gpu_seconds:,.2f}",
        values.count(row.energy_joules),
        ("(no tenant)", "dim") if row.tenant is None else row.tenant,
    ]


def write_csv(rows: Sequence[Usage], output: TextIO) -> None:
    """What is not known is an empty cell."""
    plain = csv.writer(output, lineterminator="\n")
    # Some spreadsheets split a row at semicolons.
    quoted = csv.writer(output, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    plain.writerow(Usage.__struct_fields__)
    for row in rows:
        tenant = _as_text(printable(row.tenant or ""))
        (quoted if ";" in tenant else plain).writerow([tenant, *astuple(row)[1:]])


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) or _NUMBER_OR_DATE.fullmatch(cell) else cell
