"""`inferpulse report`."""

from pathlib import Path

import click

from inferpulse_app.commands import tool
from inferpulse_app.exits import Exit


@click.command(cls=tool.Tool)
@click.argument("file", type=click.Path(path_type=Path, readable=False), required=False)
@tool.limit_option
@tool.json_option
def report(file: Path | None, limit: int, as_json: bool) -> Exit:
    """Show an incident, or a journal's percentiles and outliers.

    FILE is an incident, a journal file, or a folder of either. With no FILE it is the newest
    incident in the state folder (INFERPULSE_STATE_DIR). No server needs to be running.
    """
    from inferpulse_app.records.files import incident_at, load_incident, newest_local_incident
    from inferpulse_app.records.saved import summarize_journal
    from inferpulse_app.views.lines import Screen, print_json
    from inferpulse_app.views.reports import incident_lines, summary_lines

    path = newest_local_incident() if file is None else file
    if (incident_path := incident_at(path) if file else path) is None:
        summary = summarize_journal(path, limit)
        content, lines = {"journal": summary.to_json()}, summary_lines(summary)
    else:
        path, incident = incident_path, load_incident(incident_path)
        content, lines = {"incident": incident.raw}, incident_lines(path, incident, limit)
    if as_json:
        print_json({"path": str(path), **content})
    else:
        Screen().print(lines)
    return Exit.OK
