"""A model of an engine's scheduler: first come, first served, with batch slots, chunked prefill,
a prefix cache and preemption.

A step costs the same at any batch size, since a stream's progress follows from the number of
decode steps since it joined the batch. Equal steps between which nothing happens are run as one.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from typing import Literal, NamedTuple

from inferpulse.common.block_cache import BlockCache
from inferpulse.schema.step_model import Work, attention_pairs
from inferpulse_app.simulation.clock import EventClock
from inferpulse_app.simulation.job import Job

# `overlapped`: a step is chosen while the last one runs, as vLLM and SGLang do on a GPU. `serial`:
# it is chosen afterwards. `late`: as serial, but a step's results are read after the next step.
Pipeline = Literal["overlapped", "serial", "late"]

# SGLang books this share of the running requests' output limits. It falls over so many steps.
_FIRST_BOOKED, _LAST_BOOKED, _BOOKING_STEPS = 0.7, 0.098, 600
# In a longer run of steps, the contexts grow enough to matter.
_SHORT_RUN = 8
_NO_WORK = Work()


class EngineShape(NamedTuple):
    slots: int = 256
    kv_tokens: int = 1_000_000
    # The most tokens in a step, and the most of one prompt unless that is alone in the engine.
    step_tokens: int = 8192
    chunk_tokens: int | None = None
    caches_prefixes: bool = True
    # Streams go on in a step that has prompts. SGLang's wait.
    mixes_prompts: bool = True
    # What a step computes for a stream, and the share that is kept. Speculation changes both.
    tokens_per_step: int = 1
    kept_share: float = 1.0
    context_tokens: int = 32_768
    block_size: int = 1
    # A request starts only if there is room for its output limit, up to this many tokens.
    booked_tokens: int = 0
    pipeline: Pipeline = "overlapped"


@dataclass(eq=False, slots=True)
class _Sequence:
    """One of a request's choices. The first one's progress is the request's."""

    job: Job
    is_first: bool
    marks: list[int]
    sizes: list[int]
    size: int
    # Its outputs, less those of the decode steps since the one numbered `joined`.
    made: float = 0
    joined: float = math.inf
    # With the steps that have been chosen: the tokens still to compute before its next output,
    # and its outputs. While it streams, those too are less the decode steps'.
    due: int = 0
    planned: float = 0
    # The number of its last decode step. It is 0 unless it streams.
    last_step: int = 0
    is_running: bool = False


class _Step(NamedTuple):
    # Each prompt's sequence, its tokens in the step, and whether they are its last.
    prompts: list[tuple[_Sequence, int, bool]]
    ending: list[_Sequence]
    work: Work
    # The part of that which is not prompts.
    decoding: Work
    start: float
    seconds: float
    repeats: int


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
        self.running: dict[_Sequence, None] = {}
        self.waiting: deque[_Sequence] = deque()
        self.cache = BlockCache(shape.kv_tokens)
        self.preemptions = 0
        # Somebody acts on its steps, so none may be passed over that such an act could change.
        self.is_watched = False
        self._clock, self._on_step, self._on_end = clock, on_step, on_end
        self._gain = shape.tokens_per_step * shape.kept_share
        # Those that are running: in their prompts, and by their last steps.
        self._prompts: list[_Sequence] = []
        self._by_end: list[tuple[int, int, _Sequence]] = []
        self._streams, self._context = 0, 0.0
        # Of decode steps: those that have been chosen, have ended, and came before the last idling.
        self._chosen = self._ended = self._before_idle = 0
        self._steps: deque[_Step] = deque()
        self._ends_at = 0.0
        self._will_choose = self._is_kv_full = False
        self._unfinished: dict[Job, list[_Sequence]] = {}
        self._numbers = itertools.count(2**64)

    @property
    def lacks_room(self) -> bool:
        """The first waiting sequence has no slot, or no KV room."""
        return bool(self.waiting) and (self._is_kv_full or len(self.running) >= self.shape.slots)

    def add(self, job: Job) -> None:
        ask, sequences = job.ask, list[_Sequence]()
        for _ in range(ask.prompts):
            if self.shape.caches_prefixes and ask.prompts == 1:
                marks, sizes = ask.marks_and_sizes()
            else:
                marks, sizes = [next(self._numbers)], [max(job.size // ask.prompts, 1)]
            for _ in range(ask.choices // ask.prompts):
                sequences.append(_Sequence(job, not sequences, marks, sizes, sum(sizes)))
        if self.shape.caches_prefixes and (warm := ask.warm_blocks):
            self.cache.hold(marks[:warm], sizes[:warm])
            self.cache.release(marks[:warm], 0)
        job.count_made = partial(self._count_made, sequences[0])
        self._unfinished[job] = sequences
        self.waiting += sequences
        if not self._will_choose:
            self._choose_next()

    def abort(self, job: Job) -> None:
        for sequence in self._unfinished.pop(job, ()):
            if sequence.is_running:
                self._stop(sequence)
            else:
                self.waiting.remove(sequence)
                self._is_kv_full = False

    def _choose_next(self) -> None:
        clock, pipeline, has_unread = self._clock, self.shape.pipeline, bool(self._steps)
        step = self._choose(max(self._ends_at, clock.now))
        self._will_choose = step is not None
        if pipeline == "late" and has_unread:
            clock.for_engine(clock.now + (step.seconds if step else 0), self._end_step)
        if step is None:
            self._before_idle = self._before_idle if self.running else self._chosen
            return
        self._steps.append(step)
        last_at = step.start + step.seconds * (step.repeats - 1)
        self._ends_at = last_at + step.seconds
        if pipeline != "late":
            clock.for_engine(self._ends_at, self._end_step)
        clock.for_engine(last_at if pipeline == "overlapped" else self._ends_at, self._choose_next)

    def _choose(self, start: float) -> _Step | None:
        shape, gain = self.shape, self._gain
        while self._streams * gain > self.cache.free_tokens and len(self.running) > 1:
            self._preempt_newest()
        prompts, pairs, tokens = self._choose_prompts() if self._prompts or self.waiting else _NONE
        streams = self._streams if shape.mixes_prompts or not prompts else 0
        if not prompts and not streams:
            return None
        work = decoding = _NO_WORK
        if streams:
            work = decoding = Work(streams * shape.tokens_per_step, streams, int(self._context))
        if prompts:
            count = len(prompts)
            work = Work(work.tokens + tokens, streams + count, work.context, pairs, count)
        seconds = self.step_time(work)
        repeats = 1 if prompts else self._count_repeats(start, seconds)
        if repeats > _SHORT_RUN:
            half_way = int(self._context + streams * gain * (repeats - 1) / 2)
            seconds = self.step_time(work := Work(work.tokens, streams, half_way))
            decoding = work
        ending = self._advance_streams(repeats) if streams else []
        for one, _, is_last in prompts:
            if is_last and not self._begin_stream(one):
                ending.append(one)
        return _Step(prompts, ending, work, decoding, start, seconds, repeats)

    def _choose_prompts(self) -> tuple[list[tuple[_Sequence, int, bool]], int, int]:
        """With their attention pairs and their tokens."""
        shape, chosen, pairs = self.shape, list[tuple[_Sequence, int, bool]](), 0
        left = most = (
            shape.step_tokens - self._streams * shape.tokens_per_step * shape.mixes_prompts
        )
        chunk = shape.chunk_tokens if len(self.running) + len(self.waiting) > 1 else None
        while left > 0 and (len(chosen) < len(self._prompts) or self._start_next()):
            one = self._prompts[len(chosen)]
            new = min(one.due, left, chunk or left)
            pairs += attention_pairs(new, one.size + int(one.planned) - one.due)
            one.due, left = one.due - new, left - new
            chosen.append((one, new, not one.due))
        if chosen:
            self._prompts = [one for one in self._prompts if one.due]
        return chosen, pairs, most - left

    def _start_next(self) -> bool:
        if not self.waiting or self._is_kv_full or len(self.running) >= self.shape.slots:
            return False
        one, cache = self.waiting[0], self.cache
        cached, held = (sum(one.sizes[:blocks]) for blocks in cache.find(one.marks))
        room = cache.free_tokens - (one.size - held + one.made + len(self.running) * self._gain)
        if self.running and (room <= 0 or self._is_overbooked(one, room)):
            self._is_kv_full = True
            return False
        self.running[self.waiting.popleft()] = None
        self._prompts.append(one)
        cache.hold(one.marks, one.sizes)
        cache.grow(one.made + self.shape.block_size // 2)
        cached = min(cached, one.size - 1)
        one.is_running, one.planned, one.due = True, one.made, one.size + int(one.made) - cached
        if (job := one.job).began_at is None:
            job.began_at, job.cached, job.computed = self._clock.now, cached, cached
        return True

    def _is_overbooked(self, new: _Sequence, room: float) -> bool:
        if (most := self.shape.booked_tokens) * (len(self.running) + 1) < room:
            return False

        def booked(one: _Sequence) -> float:
            return min((one.job.ask.max_tokens or math.inf) - self._count_made(one), most)

        fallen = min((self._chosen - self._before_idle) / _BOOKING_STEPS, 1)
        share = _FIRST_BOOKED - (_FIRST_BOOKED - _LAST_BOOKED) * fallen
        return booked(new) + share * sum(map(booked, self.running)) >= room

    def _begin_stream(self, one: _Sequence) -> bool:
        """Its prompt's last chunk gives an output. Returns false if that is all it makes."""
        self.cache.grow(1)
        one.planned += 1
        if (left := one.job.ask.output - one.planned) <= 0:
            return False
        one.joined, one.last_step = self._chosen, self._chosen + math.ceil(left / self._gain)
        heappush(self._by_end, (one.last_step, next(self._numbers), one))
        self._streams += 1
        self._context += one.size + one.planned
        return True

    def _advance_streams(self, steps: int) -> list[_Sequence]:
        """Returns those that end with the last of the steps."""
        self._chosen += steps
        self._context += (grown := steps * self._streams * self._gain)
        self.cache.grow(grown)
        ending, by_end = [], self._by_end
        while by_end and by_end[0][0] <= self._chosen:
            last_step, _, one = heappop(by_end)
            if one.last_step == last_step:  # or else it has been stopped since
                self._end_stream(one)
                ending.append(one)
        return ending

    def _end_stream(self, one: _Sequence) -> None:
        one.planned, one.last_step = one.planned + (self._chosen - one.joined) * self._gain, 0
        self._streams -= 1
        self._context = self._context - one.size - one.planned if self._streams else 0.0

    def _count_repeats(self, start: float, seconds: float) -> int:
        """Until a stream ends, the cache is full, or anything else happens."""
        before = self._steps[-1] if self._steps else None
        if before is not None and (before.ending or (before.prompts and self.is_watched)):
            return 1
        to_full = self.cache.free_tokens // (self._streams * self._gain)
        # The step in which an event falls has been chosen before it, and the next one may have.
        chosen_before = 0 if self.is_watched else 2 if self.shape.pipeline == "overlapped" else 1
        to_event = (self._clock.quiet_until - start) / seconds + chosen_before
        return max(int(min(self._by_end[0][0] - self._chosen, to_full, to_event)), 1)

    def _end_step(self) -> None:
        step, now = self._steps.popleft(), self._clock.now
        if step.decoding.sequences:
            self._ended += step.repeats
        for one, new, is_last in step.prompts:
            if one.is_running:
                job = one.job
                one.made += is_last
                if one.is_first:
                    job.computed = min(job.computed + new, job.size)
                if is_last and job.first_at is None:
                    job.first_at = now
        ended = [one.job for one in step.ending if one.is_running and self._finish(one)]
        for job in ended:
            self._on_end(job)
        self._on_step(step.work, step.decoding, step.seconds, step.repeats)
        if not self._will_choose:
            self._choose_next()

    def _finish(self, one: _Sequence) -> bool:
        """Returns whether its whole request has ended."""
        answer = one.job.ask.answer_blocks if one.is_first and self.shape.caches_prefixes else ()
        if answer:  # a later prompt repeats it
            marks, sizes = map(list, zip(*answer, strict=True))
            self.cache.grow(-(named := min(sum(sizes), one.planned)))
            self.cache.hold(marks, sizes)
            one.marks, one.planned = one.marks + marks, one.planned - named
        self._stop(one)
        (others := self._unfinished[one.job]).remove(one)
        if not others:
            del self._unfinished[one.job]
        return not others

    def _preempt_newest(self) -> None:
        self._stop(victim := next(reversed(self.running)))
        self.waiting.appendleft(victim)
        self.preemptions += 1
        self._is_kv_full = True

    def _stop(self, one: _Sequence) -> None:
        if one.last_step:
            self._end_stream(one)
        elif one.due:
            self._prompts.remove(one)
        one.made, one.joined = self._count_made(one), math.inf
        del self.running[one]
        self.cache.release(one.marks, one.planned + self.shape.block_size // 2)
        one.is_running = self._is_kv_full = False

    def _count_made(self, one: _Sequence) -> int:
        ended = self._ended
        if self._steps and (step := self._steps[0]).repeats > 1:
            ended += min(
                max(int((self._clock.now - step.start) / step.seconds), 0), step.repeats - 1
            )
        return min(round(one.made + max(ended - one.joined, 0) * self._gain), one.job.ask.output)


_NONE: tuple[list[tuple[_Sequence, int, bool]], int, int] = [], 0, 0
