"""Where a node's time went, and who cost others most."""

from collections.abc import Iterator

from rich.text import Text

from inferpulse_app.records.overview import Overview
from inferpulse_app.records.schema import Attainment
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, heading, labelled, line, table

MAX_TENANTS = 20


def overview_lines(overview: Overview | None) -> Iterator[Text]:
    """It begins with an empty line, as each heading does."""
    if overview is not None:
        yield from _delays(overview)
        yield from _targets(overview.targets)


def _targets(targets: list[Attainment]) -> Iterator[Text]:
    rows = [
        [
            *map(values.count, (one.met, one.missed)),
            values.percent(one.attainment_ratio),
            values.UNKNOWN if (rate := one.goodput_requests_per_s) is None else f"{rate:.2f}/s",
            one.tenant or "",
            misses_text(one),
        ]
        for one in targets[:MAX_TENANTS]
    ]
    if rows:
        yield from heading("Targets")
        header = "MET", "MISSED", "SHARE", "GOODPUT", "TENANT", "WHY MISSED"
        yield from table(header, rows, ">>>><<")


def misses_text(attainment: Attainment) -> str:
    return ", ".join(f"{one.cause} {one.requests:,}" for one in attainment.misses[:3])


def _delays(overview: Overview) -> Iterator[Text]:
    requests = values.pluralize(overview.requests, "request")
    if not overview.causes:
        yield from heading("Where the time went", f"no delays in {requests}")
        return
    share = overview.lost_s / overview.duration_s if overview.duration_s > 0 else None
    lost = (
        f"{requests} lost {values.seconds(overview.lost_s)}, {values.percent(share)} of their time"
    )
    yield from heading("Where the time went", lost)
    causes = [
        [one.cause, values.seconds(one.seconds), values.count(one.requests)]
        for one in overview.causes
    ]
    yield from table(("CAUSE", "LOST", "REQUESTS"), causes, "<>>")
    if overview.culprits:
        culprits: list[list[Part]] = [
            [
                (one.request_id[:40], "cyan"),
                values.seconds(one.seconds),
                values.count(one.requests),
                values.count(one.input_tokens),
                one.tenant or "",
            ]
            for one in overview.culprits
        ]
        yield from heading("Requests that cost others most")
        yield from table(("ID", "COST", "DELAYED", "PROMPT", "TENANT"), culprits, "<>>><")
    if overview.tenants:
        tenants = [
            [values.seconds(one.seconds), values.count(one.requests), one.tenant or ""]
            for one in overview.tenants
        ]
        yield from heading("Tenants that cost others most")
        yield from table(("COST", "DELAYED", "TENANT"), tenants, ">><")
    if overview.advice:
        yield line()
        yield labelled("To help", overview.advice)
