"""`inferpulse plan`."""

import gc
import math
import time
from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit

MAX_REPLICAS = 1000


@click.command(cls=common.OperatorCommand)
@common.replicas_option
@common.token_file_option
@common.file_option("a state folder or a history file")
@common.since_option
@common.until_option
@click.option(
    "--scale", default="1", metavar="N", help="Have the same requests arrive N times as fast."
)
@click.option(
    "--set",
    "changes",
    multiple=True,
    metavar="NAME=VALUE",
    help="Change an engine flag or a setting, as in max-num-seqs=64. Repeatable.",
)
@click.option(
    "--replicas",
    type=click.IntRange(1, MAX_REPLICAS),
    metavar="N",
    help="Send the requests to N nodes in turn.",
)
@click.option(
    "--attainment",
    default="0.99",
    metavar="SHARE",
    show_default=True,
    help="The share of requests that must meet their targets.",
)
@common.json_option
def plan(
    urls: tuple[str, ...],
    token_file: Path | None,
    files: tuple[Path, ...],
    since: str | None,
    until: str | None,
    scale: str,
    changes: tuple[str, ...],
    replicas: int | None,
    attainment: str,
    as_json: bool,
) -> Exit:
    """Say how much more traffic a node can take, and what a flag would do.

    It replays history through a model of the engine, with the step times that the node measured.
    That needs no server and no GPU. With no range, it takes the busiest hour of the last week.

    It exits with 1 if it withholds its answer. If this machine's node is down, it reads the
    history in the state folder.
    """
    from inferpulse_app.commands.time_range import parse_filter
    from inferpulse_app.planning.plan import Question, make_plan
    from inferpulse_app.planning.study import CannotReplay
    from inferpulse_app.planning.variant import BadChange
    from inferpulse_app.sources.opening import Location
    from inferpulse_app.sources.runs import runs_to_replay
    from inferpulse_app.views.lines import print_json
    from inferpulse_app.views.plan import plan_lines
    from inferpulse_app.views.progress import ReplayProgress
    from inferpulse_app.views.sources import print_page, source_lines

    question = Question(
        common.parse_option("--scale", scale, _parse_scale),
        changes,
        replicas,
        common.parse_option("--attainment", attainment, _parse_attainment),
    )
    wanted = parse_filter(since, until, None, now=time.time())
    (runs, left_out), group = Location(urls, token_file, files).ask(
        lambda group: runs_to_replay(group, wanted), "--file reads a state folder."
    )
    gc.set_threshold(200_000)  # a replay keeps all of its requests until it ends
    progress = ReplayProgress()
    try:
        answer = make_plan(runs, question, progress.add)
    except BadChange as error:
        raise CommandError(Exit.USAGE, str(error)) from None
    except CannotReplay as error:
        raise CommandError(Exit.NOT_FOUND, str(error)) from None
    finally:
        progress.clear()
    answer["notes"] += left_out
    if as_json:
        print_json({**answer, **group.to_json()})
    else:
        footer = source_lines(group, None, (run.node for run in runs))
        print_page(list(plan_lines(answer, changes)), footer)
    group.print_warnings()
    return group.code or (Exit.UNWELL if answer["withheld"] else Exit.OK)


def _parse_scale(text: str) -> float:
    try:
        scale = float(text.strip().lower().rstrip("x\N{MULTIPLICATION SIGN}"))
    except ValueError:
        scale = math.nan
    if not 0.01 <= scale <= 1000:
        raise ValueError("a number from 0.01 to 1000, such as 1.5")
    return scale


def _parse_attainment(text: str) -> float:
    from inferpulse.parsing.values import parse_ratio

    if not (share := parse_ratio(text)):
        raise ValueError("a share above 0, such as 0.95 or 95%")
    return share
