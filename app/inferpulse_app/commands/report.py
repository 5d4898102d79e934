"""`inferpulse report`."""

from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import Exit


@click.command(cls=common.OperatorCommand)
@click.argument("file", type=click.Path(path_type=Path, readable=False), required=False)
@common.tenant_option
@common.limit_option
@common.json_option
def report(file: Path | None, tenant: str | None, limit: int, as_json: bool) -> Exit:
    """Show an incident, or a journal's delays, percentiles and outliers.

    FILE is an incident, a journal file, or a folder of either. With no FILE it is the newest
    incident in the state folder (INFERPULSE_STATE_DIR). No server needs to be running.
    """
    from inferpulse_app.records.files import incident_at, load_incident, newest_local_incident
    from inferpulse_app.records.queries import summarize_journal
    from inferpulse_app.views.lines import Screen, print_json
    from inferpulse_app.views.reports import incident_lines, repeat_cause_if_scrolled, summary_lines

    screen = Screen()
    incident_path = newest_local_incident() if file is None else incident_at(file)
    if incident_path is not None:
        incident = load_incident(incident_path)
        if as_json:
            print_json({"path": str(incident_path), "incident": incident.raw})
        else:
            lines = incident_lines(incident_path, incident, limit, tenant)
            screen.print(repeat_cause_if_scrolled(screen, lines))
    elif file is not None:
        summary = summarize_journal(file, limit, tenant)
        if as_json:
            print_json({"path": str(file), "journal": summary.to_json()})
        else:
            screen.print(summary_lines(summary))
    return Exit.OK
