"""Where a node's time went, and who cost others most."""

from collections.abc import Iterator

from rich.text import Text

from inferpulse_app.records.overview import Overview
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, heading, labelled, line, table


def overview_lines(overview: Overview | None) -> Iterator[Text]:
    """It begins with an empty line, as each heading does."""
    if overview is None:
        return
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
            [values.seconds(one.seconds), values.count(one.requests), one.tenant]
            for one in overview.tenants
        ]
        yield from heading("Tenants that cost others most")
        yield from table(("COST", "DELAYED", "TENANT"), tenants, ">><")
    if overview.advice:
        yield line()
        yield labelled("To help", overview.advice)
