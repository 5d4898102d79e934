"""Turns what a scheduler does into reports: arrivals, steps, tokens and retractions.

With overlap scheduling a step is launched while the one before it runs, and its tokens are read
after the next has been launched. So a step is noted at its launch, and reported in three parts:
when it begins, when it ends, and when its tokens are known.
"""

import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from inferpulse.engines.patching import Switch
from inferpulse.engines.sglang.alone import arrival_of, ending_of
from inferpulse.engines.sglang.cache_hooks import CacheHooks
from inferpulse.engines.updates import SchedulerEvent

# A worker whose step log is lost starts again from the next snapshot.
SNAPSHOT_EVERY_S = 10.0
# A step can accept several draft tokens, so the contexts are sent again after this many steps.
_SPECULATIVE_STEPS = 64

Change = tuple[int, int, int, str]


@dataclass(slots=True, eq=False)
class _Sequence:
    key: int
    request: Any
    # Its `queued` report, and the events that tell its worker of its key.
    arrival: tuple[Any, ...]
    naming: list[SchedulerEvent]
    was_scheduled: bool = False
    is_running: bool = False
    # Its whole prompt has been launched.
    is_decoding: bool = False
    prefilled: int = 0


@dataclass(slots=True)
class _Step:
    number: int
    launched_at: float
    blocked: str | None
    # It decodes one token for each of the same sequences as the last decode step.
    is_plain: bool = True
    changes: list[Change] = field(default_factory=list)
    # Each prompt in it, with the tokens that are cached once it has run.
    prefills: list[tuple[_Sequence, int]] = field(default_factory=list)
    prefill_only: bool = False
    is_snapshot: bool = False


class StepRecorder:
    def __init__(
        self,
        cache: CacheHooks | None,
        launches: Switch,
        *,
        caches_prefixes: bool,
        decode_tokens: int,
        alone_as: str | None = None,
    ) -> None:
        """`launches` turns the calls of `on_launch_returned` on or off, from the next launch.
        `decode_tokens` is what a step computes for a decoding sequence. `alone_as` is the model's
        name, if no hook is in the front end and so arrivals and endings are reported too."""
        # For the step log, and for the server.
        self.reports: list[Any] = []
        self.events: list[SchedulerEvent] = []
        self.durations: list[float] = []
        self.running = 0
        self.sequences: dict[Any, _Sequence] = {}
        self.released: list[Any] = []
        self._alone_as = alone_as
        self._cache = cache
        self._launches = launches
        self._caches_prefixes = caches_prefixes
        self._decode_tokens = decode_tokens
        # Keys differ between ranks too.
        self._arrivals = os.getpid() << 40
        # Launched steps: those that have not ended, and those whose tokens have not been read.
        self._unended: deque[_Step] = deque()
        self._unread: deque[_Step] = deque()
        # The batch as the step log will have it once the newest step has begun.
        self._decoding: set[_Sequence] = set()
        self._prefills: list[tuple[_Sequence, int]] = []
        self._retracted: list[_Sequence] = []
        self._decode_requests: list[Any] | None = None
        self._mode: tuple[str | None, bool] = (None, False)
        # A sequence has left, so the next tokens cannot be told as "one more for each".
        self._needs_lengths = False
        self._speculative_steps = 0
        self._snapshot_due = self._decode_s = 0.0
        # When the oldest unended step began, or with none, when the last ended. 0 if idle.
        self._since = 0.0

    def request_snapshot(self) -> None:
        self._snapshot_due = 0.0

    def on_arrival(self, request: Any, digest: str, now: float) -> None:
        self._arrivals += 1
        # How long it waited for its grammar is not a wait in the queue.
        is_late = request.grammar is not None
        arrival = "queued", self._arrivals, now, len(request.origin_input_ids), is_late
        naming: list[SchedulerEvent] = []
        if self._alone_as is None:
            naming = [("named", None, now, self._arrivals, digest)]
        else:
            self.events += arrival_of(request, self._arrivals, self._alone_as, now)
        self.sequences[request] = _Sequence(self._arrivals, request, arrival, naming)
        self.reports.append(arrival)
        self.events += naming

    def on_retraction(self, request: Any, kv_usage: float, now: float) -> None:
        if (sequence := self.sequences.get(request)) is not None and sequence.is_running:
            self.running -= 1
            sequence.is_running = sequence.is_decoding = False
            self._decoding.discard(sequence)
            self._retracted.append(sequence)
            self._decode_requests, self._needs_lengths = None, True
            self.events.append(("preempted", sequence.key, now, kv_usage))

    def on_launch(self, batch: Any, blocked: str | None, now: float) -> None:
        if self.released:
            self._remove_released(now)
        if self._cache is not None and self._cache.evicted_tokens:
            self._cache.report_evictions(now)
        step = _Step(batch.forward_iter, now, blocked, is_snapshot=now >= self._snapshot_due)
        self._speculative_steps += self._decode_tokens > 1
        is_same = batch.reqs == self._decode_requests and not self._prefills
        if not is_same or step.is_snapshot or self._speculative_steps:
            self._compare(batch, step, is_same=is_same)
        self._unread.append(step)
        self._unended.append(step)
        if len(self._unended) == 1:
            self._begin(step, now)

    def on_launch_returned(self, now: float) -> None:
        """Launching a prompt's kernels can hold the scheduler past the end of the step before."""
        if len(unended := self._unended) == 2 and unended[0].prefills and unended[1].prefills:
            self.reports.append(("launched", unended[1].launched_at, now))
        if not self._prefills:
            self._launches.turn(False)

    def on_computed(self, now: float) -> None:
        """Every step that has been launched has ended."""
        while self._unended:
            self._end(now)

    def on_result(self, batch: Any, now: float) -> None:
        number, step = batch.forward_iter, None
        while self._unended and self._unended[0].number <= number:
            self._end(now)
        while self._unread and self._unread[0].number <= number:
            step = self._unread.popleft()
        if step is not None and step.is_plain and not (self._needs_lengths or self.released):
            self.events.append(("token", None, now))
        elif batch.reqs:
            self._report_lengths(batch, step, now)
        if self.released:
            self._remove_released(now)
        if not (self.running or self._unended):
            self._since = 0.0

    def on_reset(self, now: float) -> None:
        self._remove_released(now)
        self.events.append(("reset", None, 0.0))
        if self._cache is not None:
            self._cache.on_reset(now)

    def on_idle(self, now: float) -> None:
        # In case SGLang ends a request in some way that has no hook.
        self.released += [request for request in self.sequences if request.finished()]
        self._remove_released(now)
        self._decode_requests = None
        if not self._unended:
            self._since = 0.0

    def _compare(self, batch: Any, step: _Step, *, is_same: bool) -> None:
        step.is_plain = False
        resend = step.is_snapshot or self._speculative_steps >= _SPECULATIVE_STEPS
        if is_same and not resend:
            return
        changes = {one.key: (one.key, 0, 0, "decode") for one in self._retracted}
        self._retracted = []
        for sequence, computed in self._prefills:
            tokens = self._decode_tokens if sequence.is_decoding else 0
            changes[sequence.key] = sequence.key, tokens, computed, "decode"
            if sequence.is_decoding:
                self._decoding.add(sequence)
        if batch.forward_mode.is_extend():
            decoding = self._add_prefills(batch, step, changes)
            self._launches.turn(True)
            self._decode_requests = None
        else:
            decoding = set(filter(None, map(self.sequences.get, batch.reqs)))
            self._decode_requests = batch.reqs.copy()
        step.prefill_only = bool(step.prefills) and not decoding
        if step.prefill_only:
            decoding = self._decoding
        for sequence in self._decoding - decoding:
            changes[sequence.key] = sequence.key, 0, 0, "decode"
        for sequence in decoding if resend else decoding - self._decoding:
            if not sequence.is_running:  # another node has computed its prompt
                self._start(sequence, None, step.launched_at)
            sequence.is_decoding, context = True, _length(sequence.request) - 1
            changes[sequence.key] = sequence.key, self._decode_tokens, context, "decode"
        self._decoding, self._prefills = decoding, step.prefills
        step.changes = list(changes.values())
        if resend:
            self._speculative_steps = 0
        if step.is_snapshot:
            self._snapshot_due = step.launched_at + SNAPSHOT_EVERY_S

    def _add_prefills(self, batch: Any, step: _Step, changes: dict[int, Change]) -> set[_Sequence]:
        """Returns the sequences that decode beside them, in a mixed batch."""
        decoding = set()
        rows = zip(batch.reqs, batch.extend_lens, batch.prefix_lens, strict=True)
        for request, new_tokens, context in rows:
            if (sequence := self.sequences.get(request)) is None:
                continue
            if sequence.is_decoding:
                decoding.add(sequence)
                continue
            if not sequence.is_running:
                self._start(sequence, context, step.launched_at)
            kind = "prefill" if request.multimodal_inputs is None else "media"
            changes[sequence.key] = sequence.key, new_tokens, context, kind
            sequence.prefilled = context + new_tokens
            step.prefills.append((sequence, sequence.prefilled))
            # After a retraction, its own output is prefilled again too.
            sequence.is_decoding = context + new_tokens >= _length(request)
        return decoding

    def _start(self, sequence: _Sequence, cached: int | None, now: float) -> None:
        self.running += 1
        request, key = sequence.request, sequence.key
        if sequence.was_scheduled:
            self.events.append(("resumed", key, now))
        elif cached is not None:
            external = request.cached_tokens_host + request.cached_tokens_storage
            counts = (cached, external) if self._caches_prefixes else (None, None)
            self.events.append(("scheduled", key, now, len(request.origin_input_ids), *counts))
            if self._cache is not None:
                self._cache.on_start(key, request, cached, now)
        sequence.is_running = sequence.was_scheduled = True

    def _begin(self, step: _Step, now: float) -> None:
        was_idle, self._since = not self._since, self._since or now
        if step.is_snapshot:
            sequences = self.sequences.values()
            self.reports.append(("restart", [sequence.key for sequence in sequences]))
            self.reports += [sequence.arrival for sequence in sequences]
            self.events += [event for sequence in sequences for event in sequence.naming]
        mode = step.blocked, step.prefill_only
        if step.changes or was_idle or mode != self._mode:
            self.reports.append(("began", self._since, step.changes, *mode))
            self._mode = mode

    def _end(self, at: float) -> None:
        step = self._unended.popleft()
        following = self._unended[0] if self._unended else None
        if not step.prefills:
            # Launching a prompt's kernels holds the scheduler up, so it sees this end late.
            if following and following.prefills and 0 < 2 * self._decode_s < at - self._since:
                at = max(self._since + self._decode_s, following.launched_at)
            self._decode_s = at - self._since
        self.reports.append(at)
        self.events += [
            ("prefill_progress", sequence.key, at, computed)
            for sequence, computed in step.prefills
            if computed < len(sequence.request.origin_input_ids)
        ]
        self.durations.append(at - self._since)
        self._since = at
        if following is not None:
            self._begin(following, at)

    def _report_lengths(self, batch: Any, step: _Step | None, now: float) -> None:
        sequences = list(filter(None, map(self.sequences.get, batch.reqs)))
        keys = [sequence.key for sequence in sequences]
        lengths = [_output_length(sequence.request) for sequence in sequences]
        decodes = step is not None and not step.prefills
        self.events.append(("lengths", None, now, keys, lengths, decodes))
        self._needs_lengths &= not decodes

    def _remove_released(self, now: float) -> None:
        for request in self.released:
            if (sequence := self.sequences.pop(request, None)) is not None:
                self.running -= sequence.is_running
                sequence.is_running = sequence.is_decoding = False
                self._decoding.discard(sequence)
                self._needs_lengths = True
                if self._cache is not None:
                    self._cache.on_release(sequence.key, request, sequence.prefilled, now)
                if self._alone_as is not None:
                    self.events.append(ending_of(request, sequence.key, now))
                self.reports.append(("removed", sequence.key, now))
        self.released.clear()


def _length(request: Any) -> int:
    return len(request.origin_input_ids) + len(request.output_ids)


def _output_length(request: Any) -> int:
    """Draft tokens that were accepted after its ending are not output."""
    return len(request.output_ids) if request.finished_len is None else int(request.finished_len)
