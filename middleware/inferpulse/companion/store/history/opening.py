"""Adds what a history folder holds to a reader. It blocks, and creates nothing."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.database import number
from inferpulse.companion.store.history.folder import REFUSED, SERVED, HistoryFolder
from inferpulse.companion.store.history.runs import find_runs
from inferpulse.companion.store.history.segment import read_in_flight
from inferpulse.companion.store.query.reader import Reader, Tables


def add_folder(reader: Reader, folder: HistoryFolder, asking: NodeIdentity | None = None) -> None:
    """A node that asks leaves the other running servers to answer for themselves, and for their
    earlier runs."""
    try:
        runs, segments, set_aside = find_runs(folder), folder.segments(), folder.damaged()
    except OSError as error:
        return reader.note(f"history cannot be read: {error}")
    reader.tables += map(Tables, segments)
    reader.totals.append(Tables(folder.totals))
    reader.set_aside += set_aside
    running = [found.run for found in runs if found.is_alive]
    # The requests of a companion that was replaced go on.
    going_on = {run.node_id for run in running} | ({asking.id} if asking else set())
    for run in (found.run for found in runs if found.run.node_id not in going_on):
        if run.segment is not None:
            path = folder.segment(run.segment)
            with reader.guarding(path):
                if rows := read_in_flight(path):
                    reader.tables.append(Tables.of_rows(path, rows))
    if asking is not None:
        others = [run for run in running if run.node_id != asking.id]
        reader.other_ids = {run.node_id for run in others}
        reader.other_names = {run.node for run in others} - {asking.name}
    return None


def add_copies(reader: Reader, folders: Iterable[HistoryFolder], files: Iterable[Path]) -> None:
    """They may hold the same segment, as it was at different times. The latest is taken, with
    what was in flight in it."""
    parts = []
    for folder in folders:
        add_folder(part := Reader(problems=reader.problems), folder)
        parts.append(part)
    for path in files:
        parts.append(part := Reader())
        (part.totals if path.name.startswith("totals.") else part.tables).append(Tables(path))
    copies = defaultdict(list)
    for part in parts:
        for tables in (one for one in part.tables if one.loaded is None):
            copies[_name_of(tables)].append((tables, part))
        reader.totals += part.totals
        reader.set_aside += part.set_aside
    for _, of_name in sorted(copies.items()):
        tables, part = (
            max(of_name, key=lambda one: _progress(one[0])) if of_name[1:] else of_name[0]
        )
        reader.tables += (one for one in part.tables if one.path == tables.path)
    reader.totals = list({one.path.resolve(): one for one in reader.totals}.values())


def _name_of(tables: Tables) -> str:
    """A segment's name is its alone, unless somebody has given it another."""
    name = tables.path.name
    return (
        name if name.startswith((SERVED, REFUSED)) and "-" in name else str(tables.path.resolve())
    )


def _progress(tables: Tables) -> tuple[int, int]:
    sql = "SELECT max(rowid) FROM main.requests"
    with suppress(OSError):
        return Reader().read(tables, number, sql) or 0, tables.path.stat().st_mtime_ns
    return 0, 0
