"""Records every step in the engine core: when it ran, and how its batch differs from the last.

With asynchronous scheduling a step is scheduled while the one before it runs. So its batch is noted
when it is scheduled, and reported once that one has ended.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from inferpulse.engines.patching import Switch
from inferpulse.engines.vllm.waiting import WaitWatcher
from inferpulse.schema.cache import CacheReport

# As the companion's `steps/receiver.py` describes them.
StepReport = tuple[Any, ...] | float

# A reader that has lost reports, or has just begun, starts from the next snapshot.
SNAPSHOT_EVERY_S = 10.0
# A step can accept several draft tokens, so the contexts are sent again after this many steps.
_SPECULATIVE_STEPS = 64
_MAX_STEPS_IN_FLIGHT = 64
# On a GPU, a step of this size takes little longer than one that only decodes.
_SHORT_STEP_TOKENS = 256


@dataclass(slots=True)
class _Step:
    """What is known of a step that differs from the one before it."""

    scheduled_at: float = 0.0
    # `None` if only `removed` is news.
    changes: list[tuple[str, int, int, str]] | None = None
    blocked: str | None = None
    has_prefill: bool = False
    is_snapshot: bool = False
    # Sequences that were dropped while it was the newest step.
    removed: list[StepReport] = field(default_factory=list)


class StepRecorder:
    """Most steps only decode the same batch again. Those take the first few lines of `on_schedule`
    and `_end`, and allocate nothing."""

    def __init__(
        self,
        scheduler: Any,
        waits: WaitWatcher,
        launches: Switch,
        batch_queue: Any,
        now: float,
    ) -> None:
        """Turning `launches` on asks for one call of `on_launch_returned`.
        `batch_queue` is the engine core's, if it has one: (future, its output, ...)."""
        # There is news that a reader should not wait for.
        self.is_urgent = False
        self._scheduler = scheduler
        self._waits = waits
        self._launches = launches
        self._requests = scheduler.requests
        self._batch_queue = batch_queue
        # Whether the worker has finished a step by the time that it has been handed it.
        self._computes_in_call: bool | None = None if batch_queue is not None else False
        self._reports: list[StepReport] = []
        self._sent = 0
        self._arrivals: dict[str, tuple[Any, ...]] = {}
        # The scheduler's outputs, and by their `id` those that are news.
        self._in_flight: deque[Any] = deque()
        self._news: dict[int, _Step] = {}
        # Of the newest step: each sequence's tokens, those in prefill, and why others waited.
        self._tokens: dict[str, int] = {}
        self._prefilling: list[str] = []
        self.blocked: str | None = None
        # If it held every running sequence with one token each: its size, and all requests then.
        self._plain_size = self._plain_requests = -1
        self._speculative_steps = 0
        self._snapshot_due = self._decode_s = 0.0
        # When the oldest step in flight began, or with none, when the last ended. 0 if idle.
        self._since = 0.0
        for request in scheduler.requests.values():
            self.on_arrival(request, now)

    def take(self, now: float) -> tuple[int, list[StepReport]]:
        """The reports so far, and how many came before them."""
        reports, self._reports, self.is_urgent = self._reports, [], False
        self._sent += len(reports)
        if now >= self._snapshot_due:
            self._plain_size = -1
        if len(self._in_flight) > _MAX_STEPS_IN_FLIGHT:
            self.lose()
        return self._sent - len(reports), reports

    @property
    def is_behind_a_short_step(self) -> bool:
        """The newest step waits for one whose tokens will soon be sent."""
        if len(self._in_flight) < 2:
            return False
        running = self._news.get(id(output := self._in_flight[0]))
        has_prefill = running is not None and running.has_prefill
        return not has_prefill or output.total_num_scheduled_tokens <= _SHORT_STEP_TOKENS

    def request_snapshot(self) -> None:
        self._snapshot_due, self._plain_size = 0.0, -1

    def on_arrival(self, request: Any, now: float) -> None:
        self._plain_size = -1
        if (key := request.request_id) not in self._arrivals:
            self._arrivals[key] = arrival = "queued", key, now, request.num_prompt_tokens, False
            self._reports.append(arrival)

    def note_cache(self, report: CacheReport) -> None:
        self._reports.append(("cache", report))

    def on_schedule(self, output: Any, now: float) -> None:
        if self._computes_in_call is not False and self._in_flight and self._is_computed():
            self._end(now)
        total = output.total_num_scheduled_tokens
        is_same = total == self._plain_size and len(self._requests) == self._plain_requests
        if is_same and self._since and not output.scheduled_new_reqs:
            self._in_flight.append(output)
            return
        if output.finished_req_ids:
            self._note_removed(output.finished_req_ids, now)
        if not total:
            self._plain_size, self._since = -1, self._since if self._in_flight else 0.0
            return
        follows_a_prompt = bool(self._prefilling)
        self._news[id(output)] = step = self._compare(output, now)
        self._in_flight.append(output)
        if len(self._in_flight) == 1:
            self._begin(step, now)
        elif len(self._in_flight) == 2 and follows_a_prompt and step.has_prefill:
            self._launches.turn(True)

    def on_launch_returned(self, now: float) -> None:
        """Launching a prompt's kernels can hold the engine core past the end of the step before."""
        if len(self._in_flight) == 2 and (step := self._news.get(id(self._in_flight[1]))):
            self._reports.append(("launched", step.scheduled_at, now))

    def on_output(self, output: Any, now: float, running: int) -> None:
        in_flight = self._in_flight
        if in_flight and (in_flight[0] is output or self._computes_in_call):
            self._end(now)
        if not (running or in_flight):
            self._since = 0.0

    def on_pause(self) -> None:
        self._since = self._since if self._in_flight else 0.0

    def lose(self) -> None:
        """The steps in flight will never end."""
        self._reports.append(("lost",))
        self._in_flight.clear()
        self._news.clear()
        self._tokens, self._prefilling, self._since, self.is_urgent = {}, [], 0.0, True
        self.request_snapshot()

    def _is_computed(self) -> bool:
        if self._computes_in_call is None and self._batch_queue:
            future, output, *_ = self._batch_queue[0]
            if output is self._in_flight[-1]:
                self._computes_in_call = future.done()
        return bool(self._computes_in_call)

    def _end(self, at: float) -> None:
        output = self._in_flight.popleft()
        if not self._news:
            self._reports.append(at)
            self._decode_s, self._since = at - self._since, at
            return
        step = self._news.pop(id(output), None) or _Step()
        following = self._news.get(id(self._in_flight[0])) if self._in_flight else None
        if not step.has_prefill:
            # Launching a prompt's kernels holds the engine core up, so it sees this end late.
            if following and following.has_prefill and 0 < 2 * self._decode_s < at - self._since:
                at = max(self._since + self._decode_s, following.scheduled_at)
            self._decode_s = at - self._since
        self._reports += at, *step.removed
        self.is_urgent |= bool(step.removed)
        self._since = at
        if following is not None:
            self._begin(following, at)

    def _begin(self, step: _Step, now: float) -> None:
        was_idle, self._since = not self._since, self._since or now
        if step.is_snapshot:
            self._reports += ("restart", list(self._arrivals)), *self._arrivals.values()
        if step.changes is not None or was_idle:
            self._reports.append(("began", self._since, step.changes or (), step.blocked, False))
            self.is_urgent |= step.has_prefill or was_idle

    def _note_removed(self, keys: set[str], now: float) -> None:
        reports = self._reports
        if self._in_flight:
            reports = self._news.setdefault(id(self._in_flight[-1]), _Step()).removed
        reports += [("removed", key, now) for key in keys if self._arrivals.pop(key, None)]
        self.is_urgent |= not self._in_flight

    def _compare(self, output: Any, now: float) -> _Step:
        running, waiting = self._scheduler.get_request_counts()
        blocked = self._waits.why_blocked(output, running) if waiting else None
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
        self._plain_requests = len(self._requests)
        is_news, self.blocked = changes or blocked != self.blocked, blocked
        return _Step(
            now, changes if is_news else None, blocked, bool(self._prefilling), is_snapshot
        )

    def _change(self, output: Any, key: str) -> tuple[str, int, int, str]:
        request, new_tokens = self._scheduler.requests[key], output.num_scheduled_tokens[key]
        context = max(request.num_computed_tokens - new_tokens, 0)  # it already counts this step
        if key in output.scheduled_encoder_inputs:
            return key, new_tokens, context, "media"
        # After a preemption, its own output is prefilled again too.
        in_prefill = context < request.num_tokens - 1
        return key, new_tokens, context, "prefill" if in_prefill else "decode"
