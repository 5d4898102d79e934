"""The work of `report`. It is apart from the options so that `--help` need not load it."""

from inferpulse.companion.store.query.selection import Selection
from inferpulse_app.exits import CommandError, Exit
from inferpulse_app.local_settings import state_folders
from inferpulse_app.records.files import holds_history, incident_files
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.history import HistorySource
from inferpulse_app.sources.opening import Location, ask_saved
from inferpulse_app.sources.recordings import IncidentSource
from inferpulse_app.sources.reports import (
    IncidentReport,
    RangeReport,
    report_incident,
    report_range,
)
from inferpulse_app.views.incidents import incident_lines, repeat_cause_if_scrolled
from inferpulse_app.views.lines import Screen, print_json
from inferpulse_app.views.reports import range_report_lines

_STATE_HINT = "Name a file, or set the server's INFERPULSE_STATE_DIR."


def show_report(
    location: Location, incident_id: str | None, wanted: Selection, limit: int, *, as_json: bool
) -> Exit:
    is_local = not (location.urls or location.files)

    async def ask(group: SourceGroup) -> IncidentReport | RangeReport:
        only_incidents = not group.replicas and all(type(s) is IncidentSource for s in group.saved)
        if incident_id is not None or only_incidents or not _asks_for_sums(location, wanted):
            if found := await report_incident(group, incident_id and incident_id.strip()):
                return found
            if incident_id is not None:
                raise group.not_found("incident", incident_id)
            if is_local:
                group.refuse_if_unreadable()
                raise _nothing_here(wants_history=False)
        return await report_range(group, wanted, limit)

    if is_local:
        folders = [
            f for f in state_folders() if holds_history(f) or incident_files([f / "incidents"])
        ]
        if not folders:
            raise _nothing_here(wants_history=wanted.has_range or incident_id is not None)
        found, group = ask_saved([HistorySource(folders)], ask)
    else:
        hint = "With no --url, this machine's state folder is read."
        found, group = location.ask(ask, hint, every_incident=True)
    screen, origin = Screen(), group.to_json()
    if isinstance(found, RangeReport):
        if as_json:
            print_json({**found.to_json(limit), **origin, **found.totals.expiry_json()})
        else:
            screen.print(range_report_lines(found, group, location, limit))
    elif as_json:  # its `path` says where it is from
        print_json({**found.to_json(), **(origin if group.replicas or group.problems else {})})
    else:
        lines = incident_lines(found, group, location, wanted, limit)
        screen.print(repeat_cause_if_scrolled(screen, lines))
    group.print_warnings()
    return group.code


def _asks_for_sums(location: Location, wanted: Selection) -> bool:
    """A history folder is not its state folder, whose newest incident would be shown."""
    files = location.files
    return wanted.has_range or (bool(files) and all(path.name == "history" for path in files))


def _nothing_here(*, wants_history: bool) -> CommandError:
    folders = state_folders()
    places = " or ".join(str(f if wants_history else f / "incidents") for f in folders)
    hint = "--since 12h adds up its history." if any(map(holds_history, folders)) else _STATE_HINT
    what = "No history and no incident" if wants_history else "No incident"
    return CommandError(Exit.NOT_FOUND, f"{what} in {places or 'a state folder'}. {hint}")
