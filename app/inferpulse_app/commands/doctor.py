"""`inferpulse doctor`."""

from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import Exit


@click.command(cls=common.OperatorCommand)
@common.url_option
@common.token_file_option
@click.option("--test-alert", is_flag=True, help="Send a message to each address of alert_url.")
@common.json_option
def doctor(url: str | None, token_file: Path | None, test_alert: bool, as_json: bool) -> Exit:
    """Check the installation, history, GPUs, the collector, alerts and the node.

    Run it with the server's environment. It exits with 1 if a check fails. Without --url, it is
    no failure that no node is running.
    """
    import asyncio

    from inferpulse_app.diagnosis.installation import versions
    from inferpulse_app.diagnosis.run_checks import run_checks
    from inferpulse_app.views.findings import finding_lines
    from inferpulse_app.views.lines import Screen, print_json

    findings = asyncio.run(run_checks(url, token_file, test_alert=test_alert))
    if as_json:
        print_json({"versions": versions(), "checks": [found._asdict() for found in findings]})
    else:
        Screen().print(finding_lines(findings))
    return Exit.UNWELL if any(found.status == "fail" for found in findings) else Exit.OK
