"""The answer of `inferpulse compare`."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from inferpulse.companion.analysis.steps.totals import Ratio, step_time_ratios, steps_of
from inferpulse.companion.store.query.selection import Selection
from inferpulse.schema.runs import RecordedRun
from inferpulse.schema.summary import MEASURES, PERCENTILES, merge
from inferpulse_app.commands.common import check_id
from inferpulse_app.commands.time_range import parse_filter
from inferpulse_app.exits import CommandError, Exit
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.runs import like_the_last, list_runs
from inferpulse_app.sources.totals import add_up_ended
from inferpulse_app.views.values import date_and_time, pluralize

# A smaller difference, or one that a quarter of the make-ups do not show, is not called one.
NOTABLE = 1.05
_LISTED_RUNS = 5


class _Side(NamedTuple):
    wanted: Selection
    runs: list[RecordedRun]


def parse_side(text: str, now: float) -> Selection:
    """Its `node` is a name, or the start of an id."""
    since, is_range, until = (part.strip() for part in text.partition(".."))
    if not is_range:
        return Selection(node=check_id(text, "run"))
    if not (since or until):
        raise CommandError(Exit.USAGE, "A range needs a time on one side of the dots, or on both.")
    return parse_filter(since or None, until or None, None, now=now)


async def compare_sides(
    group: SourceGroup, earlier: Selection | None, later: Selection | None
) -> dict[str, Any]:
    known = [run for run in await list_runs(group, Selection(), "setup") if run.traffic]
    if not known:
        group.refuse_if_unreadable()
        raise CommandError(Exit.NOT_FOUND, "History has no run with requests.")
    notes: list[str] = []
    new = await _read_side(group, later or Selection(node=known[-1].node_id), known, notes)
    earlier = earlier or Selection(node=_run_before(new.runs[-1], known).node_id)
    old = await _read_side(group, earlier, known, notes)
    ratios = step_time_ratios(steps_of(old.runs), steps_of(new.runs))
    if not (old.runs[-1].steps and new.runs[-1].steps):
        notes.append("Step times need an engine with its scheduler hooks on, on both sides.")
    elif unlike := [kind for kind, ratio in ratios.items() if ratio is None]:
        notes.append(f"Too few {' and '.join(unlike)} steps were of the same make-up in both.")
    changed = None
    if (before := old.runs[-1].setup) and (after := new.runs[-1].setup):
        changed = {n: {"before": a, "after": b} for n, (a, b) in before.changes_to(after).items()}
    else:
        notes.append("What changed is not known: one is from a release that recorded no flags.")
    return {
        "changed": changed,
        "step_time_ratio": {kind: r and round(r.estimate, 4) for kind, r in ratios.items()},
        "verdict": {kind: _verdict(ratio) for kind, ratio in ratios.items()},
        "earlier": await _describe(group, old),
        "later": await _describe(group, new),
        "notes": notes,
    }


def _verdict(ratio: Ratio | None) -> str | None:
    if ratio is None:
        return None
    if ratio.estimate >= NOTABLE and ratio.low > 1:
        return "slower"
    return "faster" if ratio.estimate <= 1 / NOTABLE and ratio.high < 1 else "same"


def _run_before(run: RecordedRun, known: list[RecordedRun]) -> RecordedRun:
    """Its neighbours ran beside it, so the last whose requests ended before it started is best."""
    older = [one for one in known if one.began_at < run.began_at]
    if not older:
        raise CommandError(
            Exit.NOT_FOUND,
            f"History has no run before {run.node_id}. Two ranges of one run can be compared, as "
            "in `inferpulse compare 2h..1h 1h..`.",
        )
    ended = [one for one in older if one.last_at <= run.began_at]
    return ([one for one in ended if one.node == run.node] or ended or older)[-1]


async def _read_side(
    group: SourceGroup, wanted: Selection, known: list[RecordedRun], notes: list[str]
) -> _Side:
    if (name := wanted.node) is not None:
        named = [run for run in known if run.node == name][-1:]
        named = named or [run for run in known if (run.node_id or "").startswith(name)]
        if len(named) != 1:
            last = (f"{r.node_id} from {date_and_time(r.first_at)}" for r in known[-_LISTED_RUNS:])
            problem = f"{'Several runs' if named else 'No run'} with requests"
            hint = "A range is written SINCE..UNTIL."
            message = f"{problem} can be meant by {name[:80]!r}. The last are {', '.join(last)}."
            raise CommandError(Exit.NOT_FOUND, f"{message} {hint}")
        wanted = replace(wanted, node=named[0].node_id)
    runs = [run for run in await list_runs(group, wanted, "steps") if run.traffic]
    if not runs:
        ends = f"{date_and_time(wanted.since)} to {date_and_time(wanted.until)}"
        raise CommandError(Exit.NOT_FOUND, f"History has no requests from {ends}.")
    alike = like_the_last(runs) or runs
    if others := len(runs) - len(alike):
        notes.append(f"A range leaves out {pluralize(others, 'earlier run')} with another setup.")
    return _Side(wanted, alike)


async def _describe(group: SourceGroup, side: _Side) -> dict[str, Any]:
    ids = [run.node_id for run in side.runs]
    summary = merge(
        run for run in (await add_up_ended(group, side.wanted)).runs if run.node_id in ids
    )
    seconds, judged = (summary.last_at or 0) - (summary.first_at or 0), summary.met + summary.missed
    steps = steps_of(side.runs)
    busy = sum(one.microseconds for one in steps)
    batched = sum(one.microseconds * one.sequences / one.steps for one in steps)
    return {
        "runs": [{"node": run.node, "node_id": run.node_id} for run in side.runs],
        "since": summary.first_at,
        "until": summary.last_at,
        "requests": summary.requests,
        "requests_per_s": summary.requests / seconds if seconds > 0 else None,
        "mean_batch": batched / busy if busy else None,
        "attainment": summary.met / judged if judged else None,
        **{
            measure: {
                f"p{p}": getattr(summary.distributions[measure], f"p{p}") for p in PERCENTILES
            }
            for measure in MEASURES[:3]
        },
    }
