"""Makes every check. One that fails does not stop the others."""

import asyncio
from pathlib import Path

from inferpulse_app.client.errors import NodeError
from inferpulse_app.client.node import client_for
from inferpulse_app.client.token import TokenFinder
from inferpulse_app.diagnosis.alerts import check_alerts
from inferpulse_app.diagnosis.collector import check_collector
from inferpulse_app.diagnosis.finding import Finding
from inferpulse_app.diagnosis.gpus import check_gpus
from inferpulse_app.diagnosis.history import check_history
from inferpulse_app.diagnosis.installation import check_settings, check_versions
from inferpulse_app.diagnosis.node import check_node
from inferpulse_app.engines import launchers
from inferpulse_app.engines.launching import is_installed
from inferpulse_app.exits import CommandError


async def run_checks(
    url: str | None, token_file: Path | None, *, test_alert: bool
) -> list[Finding]:
    known = list(launchers().values())
    engines = [launcher for launcher in known if is_installed(launcher.PACKAGE)] or known
    findings = [*check_versions(), *check_settings(), *check_history()]
    findings += (finding for launcher in engines for finding in launcher.check_installation())
    (of_node, refused), of_gpus, of_collector, of_alerts = await asyncio.gather(
        _ask_node(url, token_file),
        check_gpus(),
        check_collector(),
        check_alerts(send_test=test_alert),
    )
    # Loading an engine takes memory that a server beside us may need, and a server knows its hooks.
    for launcher in engines if refused else ():
        findings += await launcher.try_hooks()
    return [*findings, *of_gpus, *of_collector, *of_alerts, *of_node]


async def _ask_node(url: str | None, token_file: Path | None) -> tuple[list[Finding], bool]:
    """Also whether nothing listens at the address."""
    try:
        async with client_for(url, TokenFinder(token_file)) as node:
            state = await node.state()
    except NodeError as failure:
        if failure.connection_refused and url is None:
            return [Finding("node", "info", f"none is running: {failure.message}")], True
        return [Finding("node", "fail", failure.message)], failure.connection_refused
    except CommandError as failure:
        return [Finding("node", "fail", f"not asked: {failure.message}")], False
    return list(check_node(node.address.label, state.value)), False
