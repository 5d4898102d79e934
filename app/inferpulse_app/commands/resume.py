"""`inferpulse resume`."""

from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import Exit


@click.command(cls=common.OperatorCommand)
@common.urls_option
@common.token_file_option
@common.json_option
def resume(urls: tuple[str, ...], token_file: Path | None, as_json: bool) -> Exit:
    """End a drain, so that the nodes take requests again.

    It exits with 1 if a node was told to stop, or is not ready for another reason.
    """
    from inferpulse_app.commands.each_node import DrainAnswer, ask_each, print_each
    from inferpulse_app.records.schema import READY
    from inferpulse_app.views.lines import Part
    from inferpulse_app.views.node import status_with_reasons

    def describe(answer: DrainAnswer) -> tuple[list[Part], bool]:
        report = answer.value
        status = status_with_reasons(report.status, report.reasons)
        return ["Resumed. The node is ", *status, "."], report.status in READY

    outcomes = ask_each(urls, token_file, lambda node: node.resume())
    return print_each(outcomes, describe, as_json=as_json)
