"""Records every step in the engine core: when it ran, and how its batch differs from the last.

With asynchronous scheduling a step is scheduled while the one before it runs. So its batch is noted
when it is scheduled, and reported once that one has ended.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from inferpulse.engines.vllm.transport import take_label
from inferpulse.engines.vllm.waiting import why_blocked

# A tuple that begins with its name, or the time at which a step ended.
StepReport = tuple[Any, ...] | float

# A reader that has lost reports, or has just begun, starts from the next snapshot.
SNAPSHOT_EVERY_S = 10.0
# A step can accept several draft tokens, so the contexts are sent again after this many steps.
_SPECULATIVE_STEPS = 64
_MAX_STEPS_IN_FLIGHT = 64


@dataclass(slots=True)
class _Step:
    output: Any
    scheduled_at: float
    # `None` if it is like the one before it.
    changes: list[tuple[str, int, int, str]] | None
    blocked: str | None
    has_prefill: bool = False
    is_snapshot: bool = False
    # Sequences that were dropped while it was the newest step.
    removed: list[StepReport] = field(default_factory=list)


class StepRecorder:
    def __init__(self, scheduler: Any, now: float) -> None:
        # There is news that a reader should not wait for.
        self.is_urgent = False
        self._scheduler = scheduler
        self._reports: list[StepReport] = []
        self._sent = 0
        self._arrivals: dict[str, tuple[Any, ...]] = {}
        self._in_flight: deque[_Step] = deque()
        # Of the newest step: each sequence's tokens, those in prefill, and why others waited.
        self._tokens: dict[str, int] = {}
        self._prefilling: list[str] = []
        self._blocked: str | None = None
        # Its size, if it held every running sequence with one token each.
        self._plain_size = -1
        self._speculative_steps = 0
        self._snapshot_due = self._started_at = self._decode_s = 0.0
        # The end of the last step, while there is more to run.
        self._busy_from: float | None = None
        for request in scheduler.requests.values():
            self.on_arrival(request, now)

    def take(self) -> tuple[int, list[StepReport]]:
        """The reports so far, and how many came before them."""
        reports, self._reports, self.is_urgent = self._reports, [], False
        self._sent += len(reports)
        return self._sent - len(reports), reports

    def request_snapshot(self) -> None:
        self._snapshot_due = 0.0

    def on_arrival(self, request: Any, now: float) -> None:
        label = take_label(request)
        if (key := request.request_id) not in self._arrivals:
            arrival = key, now, request.client_index, request.num_prompt_tokens, label
            self._arrivals[key] = arrival
            self._reports.append(("queued", *arrival))

    def on_schedule(self, output: Any, now: float, counts: tuple[int, int]) -> None:
        if output.finished_req_ids:
            self._note_removed(output.finished_req_ids, now)
        if not (total := output.total_num_scheduled_tokens):
            self._plain_size = -1
            self._busy_from = self._busy_from if self._in_flight else None
            return
        blocked = why_blocked(self._scheduler, output, counts) if counts[1] else None
        is_plain = total == self._plain_size == len(output.num_scheduled_tokens)
        if is_plain and not output.scheduled_new_reqs and now < self._snapshot_due:
            step = _Step(output, now, None if blocked == self._blocked else [], blocked)
        else:
            step = self._compare(output, now, blocked, counts[0])
        self._blocked = blocked
        self._in_flight.append(step)
        if len(self._in_flight) == 1:
            self._begin(step, now)
        elif len(self._in_flight) > _MAX_STEPS_IN_FLIGHT:
            self.lose()

    def on_submitted(self, now: float, *, is_done: bool) -> None:
        """The newest step has been handed to the worker, and the engine core is free again."""
        steps = self._in_flight
        if len(steps) == 1 and is_done:  # a worker that computes in the call
            self._end(now)
        elif len(steps) == 2 and steps[1].has_prefill and not steps[0].has_prefill:
            # Launching a prompt's kernels can take long, and hides when the step before it ended.
            usual_end = self._started_at + self._decode_s
            if self._decode_s and now - usual_end > self._decode_s:
                self._end(max(usual_end, steps[1].scheduled_at))

    def on_output(self, output: Any, now: float) -> None:
        if self._in_flight and self._in_flight[0].output is output:
            self._end(now)
        if not self._scheduler.running:
            self._busy_from = None

    def on_pause(self) -> None:
        self._busy_from = None

    def lose(self) -> None:
        """The steps in flight will never end."""
        self._reports.append(("lost",))
        self._in_flight.clear()
        self._tokens, self._prefilling, self._plain_size = {}, [], -1
        self._snapshot_due, self._busy_from, self.is_urgent = 0.0, None, True

    def _note_removed(self, keys: set[str], now: float) -> None:
        reports = self._in_flight[-1].removed if self._in_flight else self._reports
        reports += [("removed", key, now) for key in keys if self._arrivals.pop(key, None)]
        self.is_urgent |= not self._in_flight

    def _compare(self, output: Any, now: float, blocked: str | None, running: int) -> _Step:
        tokens, before = output.num_scheduled_tokens, self._tokens
        is_snapshot = now >= self._snapshot_due
        self._speculative_steps += bool(output.scheduled_spec_decode_tokens)
        if is_snapshot or self._speculative_steps >= _SPECULATIVE_STEPS:
            changed, self._speculative_steps = set(tokens), 0
        else:
            changed = set() if tokens == before else {k for k, _ in tokens.items() - before.items()}
            changed.update(key for key in self._prefilling if key in tokens)
            changed.update(new.req_id for new in output.scheduled_new_reqs)
        if is_snapshot:
            self._snapshot_due = now + SNAPSHOT_EVERY_S
        changes = [self._change(output, key) for key in changed]
        if changed or len(tokens) != len(before):
            changes += [(key, 0, 0, "decode") for key in before.keys() - tokens.keys()]
        self._tokens = tokens
        self._prefilling = [key for key, _, _, kind in changes if kind != "decode"]
        is_plain = output.total_num_scheduled_tokens == len(tokens) == running
        self._plain_size = running if is_plain and not self._prefilling else -1
        is_news = changes or blocked != self._blocked
        return _Step(
            output, now, changes if is_news else None, blocked, bool(self._prefilling), is_snapshot
        )

    def _change(self, output: Any, key: str) -> tuple[str, int, int, str]:
        request, new_tokens = self._scheduler.requests[key], output.num_scheduled_tokens[key]
        context = max(request.num_computed_tokens - new_tokens, 0)  # it already counts this step
        if key in output.scheduled_encoder_inputs:
            return key, new_tokens, context, "media"
        # After a preemption, its own output is prefilled again too.
        in_prefill = context < request.num_tokens - 1
        return key, new_tokens, context, "prefill" if in_prefill else "decode"

    def _begin(self, step: _Step, now: float) -> None:
        follows_at_once = self._busy_from is not None
        self._started_at = now if self._busy_from is None else self._busy_from
        if step.is_snapshot:
            self._reports.append(("snapshot", list(self._arrivals.values())))
        if step.changes is not None or not follows_at_once:
            self._reports.append(("began", self._started_at, step.changes or (), step.blocked))
            self.is_urgent |= step.has_prefill or not follows_at_once

    def _end(self, at: float) -> None:
        step = self._in_flight.popleft()
        self._reports.append(at)
        if not step.has_prefill:
            self._decode_s = at - self._started_at
        if step.removed:
            self._reports += step.removed
            self.is_urgent = True
        self._busy_from = at
        if self._in_flight:
            self._begin(self._in_flight[0], at)
