"""`inferpulse usage`."""

import sys
from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit


@click.command(cls=common.OperatorCommand)
@common.url_option
@common.token_file_option
@common.tenant_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@common.json_option
def usage(
    url: str | None, token_file: Path | None, tenant: str | None, as_csv: bool, as_json: bool
) -> Exit:
    """Show each tenant's requests, tokens, GPU seconds and energy.

    The totals are since the node started. GPU seconds and energy are allocations: each step's
    time is shared among its requests by a model of what each added to it.
    """
    if as_csv and as_json:
        raise CommandError(Exit.USAGE, "Give --csv or --json, not both.")
    from inferpulse_app.client.node import with_node
    from inferpulse_app.views.lines import Screen, print_json
    from inferpulse_app.views.usage import usage_lines, write_csv

    found = with_node(url, token_file, lambda node: node.usage(tenant))
    if as_json:
        print_json(found.raw)
    elif as_csv:
        write_csv(found.value.tenants, sys.stdout)
    else:
        Screen().print(usage_lines(found.value.tenants))
    return Exit.OK
