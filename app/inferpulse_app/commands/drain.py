"""`inferpulse drain`."""

from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit


@click.command(cls=common.OperatorCommand)
@common.urls_option
@common.token_file_option
@click.option("--wait", is_flag=True, help="Show progress, and return when the node is idle.")
@click.option(
    "--timeout",
    metavar="TIME",
    help="Cut off requests that still run this long after the node's drain_notice, as in 30s. "
    "Without it, none is cut.",
)
@common.json_option
def drain(
    urls: tuple[str, ...], token_file: Path | None, wait: bool, timeout: str | None, as_json: bool
) -> Exit:
    """Take nodes out of service, and let their requests finish.

    Readiness fails at once. The process keeps running, and `inferpulse resume` undoes it. With
    --wait it exits with 1 if work was cut off or remains, or if a node was resumed meanwhile.
    """
    from inferpulse.parsing.values import is_none
    from inferpulse_app.client.draining import drain_and_wait
    from inferpulse_app.client.node import NodeClient
    from inferpulse_app.commands.each_node import DrainAnswer, ask_each, print_each
    from inferpulse_app.views.lines import Part
    from inferpulse_app.views.progress import DrainProgress
    from inferpulse_app.views.values import pluralize

    limit = None if is_none(timeout) else common.parse_duration_option("--timeout", str(timeout))
    progress = DrainProgress()
    in_flight_by_node: dict[NodeClient, int] = {}

    async def ask(node: NodeClient) -> DrainAnswer:
        def show(in_flight: int, waited: float) -> None:
            in_flight_by_node[node] = in_flight
            progress.show(sum(in_flight_by_node.values()), waited)

        if not wait:
            return await node.drain(wait=False, timeout=limit)
        try:
            return await drain_and_wait(node, limit, show)
        finally:
            in_flight_by_node.pop(node, None)

    def describe(answer: DrainAnswer) -> tuple[list[Part], bool]:
        report, remaining = answer.value, answer.value.remaining
        work = f"{pluralize(report.in_flight, 'request')} in flight"
        work += f", and {', '.join(remaining)}" if remaining else ""
        ended = f"{pluralize(report.finished, 'request')} finished, {report.cut:,} cut off"
        if "draining" not in report.reasons:
            return [f"Not drained: the node was resumed, with {work}."], False
        if not wait:
            return [f"Draining, with {work}. `inferpulse resume` undoes it."], True
        if report.in_flight or remaining:
            return [f"Not idle: {ended}, and still {work}."], False
        return [f"Drained: {ended}."], not report.cut

    try:
        outcomes = ask_each(urls, token_file, ask)
    except KeyboardInterrupt:
        message = "Stopped waiting. That does not end a drain: `inferpulse resume` does."
        raise CommandError(Exit.INTERRUPTED, message) from None
    finally:
        progress.clear()
    return print_each(outcomes, describe, as_json=as_json)
