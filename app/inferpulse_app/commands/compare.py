"""`inferpulse compare`."""

import time
from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import Exit


@click.command(cls=common.OperatorCommand)
@click.argument("earlier", required=False)
@click.argument("later", required=False)
@common.replicas_option
@common.token_file_option
@common.file_option("a state folder or a history file")
@common.json_option
def compare(
    earlier: str | None,
    later: str | None,
    urls: tuple[str, ...],
    token_file: Path | None,
    files: tuple[Path, ...],
    as_json: bool,
) -> Exit:
    """Show what changed between two runs, and whether the engine became slower.

    Steps of the same make-up are compared, so a heavier load is not taken for a slower engine.

    EARLIER and LATER are each a run's id, a node's name, or a range such as 09:00..10:00 or 1h..
    LATER is the last run unless it is given, and EARLIER is the run before it.

    If this machine's node is down, it reads the history in the state folder.
    """
    from inferpulse_app.sources.comparison import compare_sides, parse_side
    from inferpulse_app.sources.opening import Location
    from inferpulse_app.views.compare import comparison_lines
    from inferpulse_app.views.lines import print_json
    from inferpulse_app.views.sources import print_page, source_lines

    now = time.time()
    sides = [None if text is None else parse_side(text, now) for text in (earlier, later)]
    answer, group = Location(urls, token_file, files).ask(
        lambda group: compare_sides(group, *sides), "--file reads a state folder."
    )
    if as_json:
        print_json({**answer, **group.to_json()})
    else:
        print_page(list(comparison_lines(answer)), source_lines(group))
    group.print_warnings()
    return group.code
