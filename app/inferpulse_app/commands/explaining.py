"""The work of `explain`. It is apart from the options so that `--help` need not load it."""

from msgspec import to_builtins

from inferpulse.companion.store.query.selection import Selection
from inferpulse_app.exits import Exit
from inferpulse_app.records.overview import overview_of
from inferpulse_app.records.request_lists import AFFECTED, RequestLists
from inferpulse_app.records.totals import Totals
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.opening import Location
from inferpulse_app.sources.reports import report_incident
from inferpulse_app.sources.requests import find_request, notable_requests, session_turns
from inferpulse_app.sources.totals import add_up_requests
from inferpulse_app.views.cache import session_lines
from inferpulse_app.views.lines import Screen, print_json
from inferpulse_app.views.overview import overview_lines
from inferpulse_app.views.requests import attempt_lines, list_lines, timeline_lines
from inferpulse_app.views.sources import print_page, source_lines

_FILE_HINT = "--file reads a state folder, a journal or an incident."


def explain_one(
    location: Location,
    any_id: str,
    wanted: Selection,
    limit: int,
    *,
    with_events: bool,
    as_json: bool,
) -> Exit:
    found, group = location.ask(lambda g: find_request(g, any_id, wanted, limit), _FILE_HINT)
    if found is None:
        clause = "" if wanted.tenant is None else f" for the tenant {wanted.tenant!r}"
        clause += " in that range of time." if wanted.has_range else "."
        raise group.not_found("request", any_id, clause + ("" if group.saved else f" {_FILE_HINT}"))
    origin = group.to_json()
    if as_json:
        attempts = {"other_attempts": found.other_attempts[:limit]} if found.other_attempts else {}
        print_json({**to_builtins(found.timeline), **attempts, **origin})
    else:
        screen, labels = Screen(), group.labels
        lines = [*timeline_lines(found.timeline, labels, screen.width, with_events=with_events)]
        lines += attempt_lines(found, labels, limit)
        print_page(lines, source_lines(group) if origin.keys() & {"nodes", "read_from"} else ())
    group.print_warnings()
    return Exit.OK


def explain_session(
    location: Location, session: str, wanted: Selection, limit: int, *, as_json: bool
) -> Exit:
    turns, group = location.ask(lambda g: session_turns(g, session, wanted, limit), _FILE_HINT)
    if not turns:
        raise group.not_found("session", session)
    shown, has_more = turns[:limit][::-1], len(turns) > limit
    if as_json:
        print_json({"requests": shown, "has_more": has_more, **group.to_json()})
    else:
        print_page(list(session_lines(shown, has_more=has_more)), source_lines(group, wanted))
    group.print_warnings()
    return group.code


def explain_many(location: Location, wanted: Selection, limit: int, *, as_json: bool) -> Exit:
    async def ask(group: SourceGroup) -> tuple[Totals, RequestLists]:
        totals = await add_up_requests(group, wanted, limit)
        lists = await notable_requests(group, wanted, limit)
        has_folder = location.files and not group.replicas and AFFECTED not in lists
        if as_json and has_folder and (newest := await report_incident(group, None)):
            lists[AFFECTED] = newest.affected(wanted)[:limit]
        return totals, lists

    (totals, lists), group = location.ask(ask, _FILE_HINT)
    overview = overview_of(totals.whole, limit)
    if not any(lists.values()):
        group.refuse_if_unreadable()
    if as_json:
        print_json({**lists, "overview": overview, **group.to_json(), **totals.expiry_json()})
    else:
        lines = [*overview_lines(overview), *list_lines(lists, group.labels)][1:]
        footer = source_lines(group, wanted, totals.by_node, totals)
        print_page(lines, footer, "There are no requests to show.")
    group.print_warnings()
    return group.code
