"""A node's replay of its own last minutes. Its companion runs this module, and reads one line.

The arguments are the history folder, the node's id, and the two ends of the range.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from inferpulse.schema.runs import LEAST_REQUESTS, Forecast, RecordedRun

ATTAINMENT = 0.99
# The multiples of the limit that its curve has, beside those that the search tried.
_CURVE = (1.25, 1.6)
_TIMEOUT_S = 300
# Not the lowest priority, at which a node with no idle core would never learn its load.
_NICENESS = 10


def forecast(run: RecordedRun, since: float, until: float) -> Forecast:
    from inferpulse_app.planning.limit import HIGHEST_SCALE, LOWEST_SCALE
    from inferpulse_app.planning.max_scale import MAX_REACH, TOO_FAR
    from inferpulse_app.planning.study import CannotReplay, Study
    from inferpulse_app.planning.suggestions import suggest

    since = max(since, run.requests[0].received_at) if run.requests else since
    found = Forecast(since=since, until=until, requests=len(run.requests))
    try:
        study = Study([run], lambda _: None, is_brief=True)
    except CannotReplay as error:
        return msgspec.structs.replace(found, withheld=str(error))
    variant, traffic, replayed = study.recorded, study.traffic, study.as_recorded
    if study.backtest.distrust is not None:
        return msgspec.structs.replace(
            found, withheld=f"It is withheld, since {study.backtest.distrust}."
        )
    if (replayed.attainment or 0) < ATTAINMENT and (best := suggest(study, variant, 1, 1)):
        found.advice = f"{best[0].change}: by a replay of recent traffic, {best[0].effect}."
    if len(replayed.strains) < LEAST_REQUESTS:
        return msgspec.structs.replace(found, withheld="Too few requests had a target.")
    # More replicas cannot help a request that would miss its target on an idle node.
    wanted = ATTAINMENT
    if (replayed.attainment or 0) < ATTAINMENT:
        wanted *= study.alone(traffic, variant).attainment or 0
    limit = study.lasting_limit(traffic, variant)
    scale = min(max(limit.find(wanted, 1.1), LOWEST_SCALE), HIGHEST_SCALE)
    if not wanted:
        found.withheld = "Every request would miss its target on an idle node."
    elif limit.nearest(scale).reach > MAX_REACH:
        found.withheld = TOO_FAR
    else:
        found.load = round(1 / scale, 3)
        for multiple in _CURVE:
            if max(limit.replays) < scale * multiple * 0.9:
                limit.at(scale * multiple)
        points = sorted(limit.replays.items())
        found.curve = [(round(at, 3), round(one.attainment or 0, 4)) for at, one in points]
    return found


def _read_run(folder: Path, node_id: str, since: float, until: float) -> RecordedRun:
    from inferpulse.companion.store.history.folder import HistoryFolder
    from inferpulse.companion.store.query.reader import Reader, Tables
    from inferpulse.companion.store.query.runs import read_runs
    from inferpulse.companion.store.query.selection import Selection

    reader = Reader(list(map(Tables, HistoryFolder(folder).segments())))
    # Its last steps were noted just after the range's end, but began within it.
    runs = read_runs(reader, Selection(since=since, until=until, node=node_id), "requests").runs
    return runs[0] if runs else RecordedRun(node=None, node_id=node_id)


def _answer(found: Forecast) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode((found, time.process_time())) + b"\n")
    os._exit(0)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main(folder: str, node_id: str, *ends: str) -> None:
    os.nice(_NICENESS)  # before the slow imports
    since, until = map(float, ends)
    late = Forecast(since=since, until=until, requests=0, withheld="The replay got too little CPU.")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGALRM, lambda *_: _answer(late))
    signal.alarm(_TIMEOUT_S)
    _answer(forecast(_read_run(Path(folder), node_id, since, until), since, until))


if __name__ == "__main__":
    main(*sys.argv[1:])
