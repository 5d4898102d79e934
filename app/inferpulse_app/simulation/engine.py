"""A model of an engine's scheduler: first come, first served, with batch slots, chunked prefill,
a prefix cache and preemption. As in vLLM and SGLang, a step is chosen while the last one runs."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from inferpulse.common.block_cache import BlockCache
from inferpulse.schema.step_model import Work, attention_pairs
from inferpulse_app.simulation.clock import EventClock
from inferpulse_app.simulation.job import Job


class EngineShape(NamedTuple):
    slots: int = 256
    kv_tokens: int = 1_000_000
    # The most tokens in a step, and the most of one prompt.
    step_tokens: int = 8192
    chunk_tokens: int | None = None
    caches_prefixes: bool = True
    # Streams go on in a step that has prompts. SGLang's wait.
    mixes_prompts: bool = True
    # What a stream gains in a step. Speculation makes it more than one.
    tokens_per_step: int = 1
    context_tokens: int = 32_768


@dataclass(eq=False, slots=True)
class _Sequence:
    """One of a request's choices. The first one's progress is the request's."""

    job: Job
    is_first: bool
    marks: list[int]
    sizes: list[int]
    made: int = 0
    # With the steps that have been chosen: the tokens still to compute before its next output, its
    # outputs, and those that it holds room for.
    due: int = 0
    planned: int = 0
    is_running: bool = False


class _Step(NamedTuple):
    # Each sequence, with its prompt tokens and its new outputs.
    rows: list[tuple[_Sequence, int, int]]
    work: Work
    # The part of that which is not prompts.
    decoding: Work
    seconds: float
    # Equal steps between which nothing can happen are run as one.
    repeats: int = 1


class SimulatedEngine:
    def __init__(
        self,
        shape: EngineShape,
        clock: EventClock,
        step_time: Callable[[Work], float],
        on_step: Callable[[Work, Work, float, int], None],
        on_end: Callable[[Job], None],
    ) -> None:
        """`on_step` takes a step's work, its decoding part, its time, and how often it was run."""
        self.shape, self.step_time = shape, step_time
        self.running: list[_Sequence] = []
        self.waiting: deque[_Sequence] = deque()
        self.cache = BlockCache(shape.kv_tokens)
        self.preemptions = 0
        # The first waiting sequence found no slot, or no KV room.
        self.lacks_room = False
        self._clock, self._on_step, self._on_end = clock, on_step, on_end
        # The one that runs, and the one that has been chosen to follow it.
        self._steps: deque[_Step] = deque()
        self._ends_at = 0.0
        self._unfinished: dict[Job, list[_Sequence]] = {}
        self._unshared = itertools.count(2**64)

    def add(self, job: Job) -> None:
        marks, sizes = map(list, zip(*job.ask.blocks, strict=True))
        if not self.shape.caches_prefixes:
            marks, sizes = [next(self._unshared)], [job.size]
        choices = [_Sequence(job, n == 0, marks, sizes) for n in range(job.ask.choices)]
        self._unfinished[job] = choices
        self.waiting += choices
        self._fill()

    def abort(self, job: Job) -> None:
        for sequence in self._unfinished.pop(job, ()):
            if sequence.is_running:
                self._stop(sequence)
            else:
                self.waiting.remove(sequence)

    def _fill(self) -> None:
        while len(self._steps) < 2 and (step := self._choose()) is not None:
            self._steps.append(step)
            self._ends_at = max(self._ends_at, self._clock.now) + step.seconds * step.repeats
            self._clock.later(self._ends_at - self._clock.now, self._end_step)

    def _choose(self) -> _Step | None:
        shape, streams = self.shape, self._streams_that_fit()
        left = shape.step_tokens - len(streams) * shape.tokens_per_step * shape.mixes_prompts
        rows, pairs = [], 0
        prompts = itertools.chain(
            [one for one in self.running if one.due], iter(self._start_next, None)
        )
        while left > 0 and (one := next(prompts, None)) is not None:
            new = min(one.due, left, shape.chunk_tokens or left)
            pairs += attention_pairs(new, one.job.size + one.planned - one.due)
            one.due, left = one.due - new, left - new
            rows.append((one, new, int(not one.due)))
        streams = streams if shape.mixes_prompts or not rows else []
        if not rows and not streams:
            return None
        context = sum(one.job.size + one.planned for one in streams)
        decoding = Work(len(streams) * shape.tokens_per_step, len(streams), context)
        tokens = decoding.tokens + sum(new for _, new, _ in rows)
        work = Work(tokens, len(rows) + len(streams), context, pairs, len(rows))
        seconds = self.step_time(work)
        repeats = 1 if rows else self._count_repeats(streams, seconds)
        gain = repeats * shape.tokens_per_step
        rows += [(one, 0, min(gain, one.job.ask.output - one.planned)) for one in streams]
        for one, _, outputs in rows:
            one.planned += outputs
        self.cache.grow(sum(outputs for _, _, outputs in rows))
        return _Step(rows, work, decoding, seconds, repeats)

    def _streams_that_fit(self) -> list[_Sequence]:
        """The newest sequences lose their room until the rest can grow."""
        while True:
            streams = [
                one for one in self.running if not one.due and one.planned < one.job.ask.output
            ]
            fits = len(streams) * self.shape.tokens_per_step <= self.cache.free_tokens
            if fits or len(self.running) <= 1:
                return streams
            self._stop(victim := self.running[-1])
            self.waiting.appendleft(victim)
            self.preemptions += 1

    def _start_next(self) -> _Sequence | None:
        self.lacks_room = bool(self.waiting)
        if not self.waiting or len(self.running) >= self.shape.slots:
            return None
        one, job = self.waiting[0], self.waiting[0].job
        cached, held = (sum(one.sizes[:blocks]) for blocks in self.cache.find(one.marks))
        needed = job.size - held + one.made + len(self.running) * self.shape.tokens_per_step
        if needed >= self.cache.free_tokens and self.running:
            return None
        self.lacks_room = False
        self.running.append(self.waiting.popleft())
        self.cache.hold(one.marks, one.sizes)
        self.cache.grow(one.made)
        cached = min(cached, job.size - 1)
        one.is_running, one.planned, one.due = True, one.made, job.size + one.made - cached
        if job.began_at is None:
            job.began_at, job.cached, job.computed = self._clock.now, cached, cached
        return one

    def _count_repeats(self, streams: list[_Sequence], seconds: float) -> int:
        """Until a stream ends, the cache is full, or anything else happens."""
        before = self._steps[-1] if self._steps else None
        if before is None or before.work.prefills or len(streams) != len(self.running):
            return 1
        gain = self.shape.tokens_per_step
        to_end = math.ceil(min(one.job.ask.output - one.planned for one in streams) / gain)
        to_full = self.cache.free_tokens // (len(streams) * gain)
        # It is chosen a step early, so it stops a step short.
        to_event = (self._clock.second_at - self._ends_at) // seconds - 1
        return max(int(min(to_end - 1, to_full, to_event)), 1)

    def _end_step(self) -> None:
        step, now, ended = self._steps.popleft(), self._clock.now, []
        for one, new, outputs in step.rows:
            if not one.is_running:
                continue
            job, one.made = one.job, min(one.made + outputs, one.planned)
            if one.is_first:
                job.made, job.computed = one.made, min(job.computed + new, job.size)
            if outputs and job.first_at is None:
                job.first_at = now
            if one.made >= job.ask.output:
                self._stop(one)
                (choices := self._unfinished[job]).remove(one)
                if not choices:
                    del self._unfinished[job]
                    ended.append(job)
        for job in ended:
            self._on_end(job)
        self._on_step(step.work, step.decoding, step.seconds, step.repeats)
        self._fill()

    def _stop(self, one: _Sequence) -> None:
        self.running.remove(one)
        self.cache.release(one.marks, one.planned)
        one.is_running = False
