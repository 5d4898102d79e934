"""`inferpulse resume`."""

from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import Exit


@click.command(cls=common.OperatorCommand)
@common.url_option
@common.token_file_option
@common.json_option
def resume(url: str | None, token_file: Path | None, as_json: bool) -> Exit:
    """End a drain, so that the node takes requests again.

    It exits with 1 if the node was told to stop, or is not ready for another reason.
    """
    from inferpulse_app.client.node import with_node
    from inferpulse_app.records.schema import READY
    from inferpulse_app.views.lines import Screen, line, print_json
    from inferpulse_app.views.node import status_with_reasons

    answer = with_node(url, token_file, lambda node: node.resume())
    report = answer.value
    if as_json:
        print_json(answer.raw)
    else:
        status = status_with_reasons(report.status, report.reasons)
        Screen().print([line("Resumed. The node is ", *status, ".")])
    return Exit.OK if report.status in READY else Exit.UNWELL
