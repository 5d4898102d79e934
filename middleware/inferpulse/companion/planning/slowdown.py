"""The warning `engine_slower`: steps take a fifth longer than the same steps used to."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from inferpulse.common.notices import Notices
from inferpulse.companion.analysis.steps.totals import StepTotals, step_time_ratios
from inferpulse.companion.restorable import Restorable
from inferpulse.companion.store.query.reader import Reader
from inferpulse.companion.store.query.runs import read_runs
from inferpulse.companion.store.query.selection import Selection
from inferpulse.schema.runs import Setup, StepTotal

KEY = "engine_slower"
SLOWER, RECOVERED = 1.2, 1.1
# Steps are judged in spans of at least this long and this many. So many in a row must agree.
SPAN_S, _SPAN_STEPS, _SPANS = 10.0, 40, 3
# With nothing to judge for this long, it is no longer known to be slower.
UNSEEN_S = 600.0


class SlowdownWatch(Restorable):
    """The saved model is that of the last run with this model on these GPUs, and of this run's
    steps for as long as they were not slow. For one thread at a time."""

    SAVED = ("_saved", "_has_looked_back", "_is_raised")

    def __init__(
        self, notices: Notices, now: Callable[[], float], open_history: Callable[[], Reader]
    ) -> None:
        self._notices, self._now, self._open_history = notices, now, open_history
        self._saved, self._span = StepTotals(), StepTotals()
        self._span_since: float | None = None
        self._judged_at = now()
        self._has_looked_back = self._is_raised = False
        self._of_last_run: deque[list[StepTotal]] = deque()
        # For each of the last spans, its ratio by kind of step.
        self._recent: deque[dict[str, float]] = deque(maxlen=_SPANS)

    def add(self, steps: list[StepTotal], setup: Setup) -> None:
        now = self._now()
        if steps and not self._has_looked_back:
            self._has_looked_back = True
            threading.Thread(
                None, self._look_back, "inferpulse-last-run", [setup], daemon=True
            ).start()
        if steps and self._span_since is None:
            self._span_since = now
        self._span.merge(steps)
        if self._span_since is not None and now - self._span_since >= SPAN_S - 0.5:
            self._judge(now)
        if now - self._judged_at >= UNSEEN_S:
            self._recent.clear()
            self._clear()

    def _judge(self, now: float) -> None:
        span = self._span.as_list()
        if sum(one.steps for one in span) < _SPAN_STEPS:
            return
        self._span, self._span_since = StepTotals(), now
        while self._of_last_run:
            self._saved.merge(self._of_last_run.pop())
        found = step_time_ratios(self._saved.as_list(), span)
        ratios = {kind: ratio.estimate for kind, ratio in found.items() if ratio is not None}
        if max(ratios.values(), default=0) < RECOVERED and (ratios or not self._is_raised):
            self._saved.merge(span)
        if not ratios:
            return
        self._recent.append(ratios)
        self._judged_at = now
        if len(self._recent) < _SPANS:
            return
        least = {kind: min(one.get(kind, 0) for one in self._recent) for kind in ratios}
        if slow := [kind for kind, ratio in least.items() if ratio >= SLOWER]:
            parts = (f"{kind} steps take {ratios[kind]:.2f} times as long" for kind in slow)
            message = f"the engine is slower than its saved model: {', and '.join(parts)}"
            self._is_raised = True
            self._notices.warn(KEY, message, "engine")
        elif all(max(one.values()) < RECOVERED for one in self._recent):
            self._clear()

    def _clear(self) -> None:
        self._is_raised = False
        self._notices.clear(KEY, "engine")

    def _look_back(self, setup: Setup) -> None:
        with suppress(OSError):  # history warns of that itself
            reader = self._open_history()
            runs = read_runs(reader, Selection(), "setup").runs
            alike = [
                run
                for run in runs
                if run.setup and run.traffic and _weights_of(run.setup) == _weights_of(setup)
            ]
            if alike:
                (last,) = read_runs(reader, Selection(node=alike[-1].node_id), "steps").runs
                self._of_last_run.append(last.steps)


def _weights_of(setup: Setup) -> object:
    return setup.model, setup.flags.get("model"), setup.flags.get("model-path"), setup.gpus
