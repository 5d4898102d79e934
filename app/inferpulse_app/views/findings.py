"""`doctor`'s findings, one to a line."""

from collections.abc import Iterator

from rich.text import Text

from inferpulse_app.diagnosis.finding import Finding
from inferpulse_app.views import values
from inferpulse_app.views.lines import hanging_indent, line


def finding_lines(findings: list[Finding]) -> Iterator[Text]:
    for check, status, detail in findings:
        label = line((status.ljust(6), values.styled_status(status)[1]), (check.ljust(11), "dim"))
        yield hanging_indent(label, detail)
