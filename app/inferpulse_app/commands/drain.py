"""`inferpulse drain`."""

from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit


@click.command(cls=common.OperatorCommand)
@common.url_option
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
    url: str | None, token_file: Path | None, wait: bool, timeout: str | None, as_json: bool
) -> Exit:
    """Take a node out of service, and let its requests finish.

    Readiness fails at once. The process keeps running, and `inferpulse resume` undoes it. With
    --wait it exits with 1 if requests were cut off, or if the node was resumed meanwhile.
    """
    from inferpulse_app.client.draining import drain_and_wait
    from inferpulse_app.client.node import with_node
    from inferpulse_app.views.lines import Screen, line, print_json
    from inferpulse_app.views.progress import DrainProgress
    from inferpulse_app.views.values import pluralize

    limit = None if timeout is None else common.parse_duration_option("--timeout", timeout)
    if wait:
        progress = DrainProgress()
        try:
            answer = with_node(url, token_file, lambda n: drain_and_wait(n, limit, progress.show))
        except KeyboardInterrupt:
            message = "Stopped waiting. That does not end a drain: `inferpulse resume` does."
            raise CommandError(Exit.INTERRUPTED, message) from None
        finally:
            progress.clear()
    else:
        answer = with_node(url, token_file, lambda node: node.drain(wait=False, timeout=limit))

    report = answer.value
    in_flight = f"{pluralize(report.in_flight, 'request')} in flight"
    ended = f"{pluralize(report.finished, 'request')} finished, {report.cut:,} cut off"
    if "draining" not in report.reasons:
        sentence, clean = f"Not drained: the node was resumed, with {in_flight}.", False
    elif not wait:
        sentence, clean = f"Draining, with {in_flight}. `inferpulse resume` undoes it.", True
    elif report.in_flight:
        sentence, clean = f"Not idle: {ended}, and still {in_flight}.", False
    else:
        sentence, clean = f"Drained: {ended}.", not report.cut
    if as_json:
        print_json(answer.raw)
    else:
        Screen().print([line(sentence)])
    return Exit.OK if clean else Exit.UNWELL
