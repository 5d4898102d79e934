"""`inferpulse trace`."""

import sys
from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit


@click.command(cls=common.OperatorCommand)
@common.url_option
@common.token_file_option
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Write it here, and not to standard output.",
)
@click.option("--last", metavar="TIME", help="Only this much of the past, such as 30s.")
@common.tenant_option
def trace(
    url: str | None,
    token_file: Path | None,
    output: Path | None,
    last: str | None,
    tenant: str | None,
) -> Exit:
    """Save the recent steps and requests as a trace that Perfetto opens."""
    if output is None and sys.stdout.isatty():
        raise CommandError(Exit.USAGE, "A trace is megabytes of JSON: give --output FILE.")
    seconds = None if last is None else common.parse_duration_option("--last", last, shortest=0.001)
    from inferpulse_app.client.node import with_node

    content = with_node(url, token_file, lambda node: node.trace(seconds, tenant))
    if output is None or str(output) == "-":
        sys.stdout.buffer.write(content)
        return Exit.OK
    common.write_output(output, content)
    return Exit.OK
