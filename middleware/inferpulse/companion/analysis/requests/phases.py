"""A request's phases, derived from its events. Live requests and journals both use these rules."""

from collections.abc import Callable

import msgspec

from inferpulse.schema import timeline
from inferpulse.schema.catalogue import OUTCOME_KINDS

MAX_PHASES = 64
MAX_WAITS = 256

# With the event's fields as attributes. One from a journal may lack any of them.
EventData = object
# A sequence's index. `None` is the request as a whole.
Index = int | None


class Phase(msgspec.Struct, gc=False):
    name: str
    index: Index
    started_at: float
    ended_at: float | None = None

    def duration(self, now: float) -> float:
        return (now if self.ended_at is None else self.ended_at) - self.started_at


class Phases:
    """Each sequence, and the request as a whole, is in at most one phase at a time."""

    __slots__ = ("_engine_queue", "_open", "_preempted", "_resumes_in", "_spent", "listed", "waits")

    def __init__(self, *, sees_scheduling: bool = True, sees_resuming: bool = True) -> None:
        """If scheduling or resuming is not reported, the phases are `wait` and `unknown`."""
        self.listed: list[Phase] = []
        # The latest that are `admission` or `preempted`. Any thread may read it.
        self.waits: tuple[Phase, ...] = ()
        self._open: dict[Index, Phase] = {}
        # Of the phases that have ended. Unlike `listed`, it leaves none out.
        self._spent: dict[tuple[Index, str], float] = {}
        self._resumes_in: dict[Index, str] = {}
        self._engine_queue = "queue" if sees_scheduling else "wait"
        self._preempted = "preempted" if sees_resuming else "unknown"

    def current(self, index: Index) -> Phase | None:
        return self._open.get(index)

    def time_in(self, name: str, index: Index, now: float) -> float | None:
        """`None` if it has never been in that phase."""
        spent, phase = self._spent.get((index, name)), self._open.get(index)
        if phase is not None and phase.name == name:
            return (spent or 0) + max(phase.duration(now), 0)
        return spent

    def times(self, index: Index, now: float) -> dict[str, float]:
        """The time in each phase so far."""
        names = [name for owner, name in self._spent if owner == index]
        names += [phase.name] if (phase := self._open.get(index)) else []
        return {name: self.time_in(name, index, now) or 0 for name in names}

    def for_timeline(self, received_at: float, now: float) -> list[timeline.Phase]:
        return [
            timeline.Phase(
                p.name, p.index, p.started_at - received_at, p.duration(now), p.ended_at is None
            )
            for p in self.listed
        ]

    def end(self, index: Index, at: float) -> None:
        """Also for what no event marks: a sequence that is aborted, or ends before its prefill."""
        if (phase := self._open.pop(index, None)) is not None:
            phase.ended_at = max(at, phase.started_at)
            key = index, phase.name
            self._spent[key] = self._spent.get(key, 0) + phase.ended_at - phase.started_at

    def drop_wire_phases(self) -> None:
        """An engine reports on the request, or it was rejected: the wire's guess does not hold."""
        for name in ("wait", "decode"):
            if self._spent.pop((None, name), None) is not None or self._is_in(name, None):
                self._open.pop(None, None)
                self.listed = [p for p in self.listed if (p.index, p.name) != (None, name)]

    def _begin(self, name: str, index: Index, at: float) -> None:
        if (current := self._open.get(index)) is not None:
            if current.name == name:
                return
            self.end(index, at)
        phase = self._open[index] = Phase(name, index, at)
        if len(self.listed) < MAX_PHASES:
            self.listed.append(phase)
        if name == "admission" or name == "preempted":
            self.waits = (*self.waits[1 - MAX_WAITS :], phase)

    def _is_in(self, name: str, index: Index) -> bool:
        return (phase := self._open.get(index)) is not None and phase.name == name

    def _rename(self, index: Index, old: str, new: str) -> None:
        if self._is_in(old, index):
            self._open[index].name = new

    def _on_queued(self, source: str, data: EventData, at: float) -> None:
        if getattr(data, "queue", None) == "admission":
            self._begin("admission", None, at)
        elif not getattr(data, "preempted", None):
            self.drop_wire_phases()
            self._begin(self._engine_queue, getattr(data, "index", None), at)

    def _on_admitted(self, source: str, data: EventData, at: float) -> None:
        self._begin("wait", None, at)

    def _on_tokenizing(self, source: str, data: EventData, at: float) -> None:
        self.drop_wire_phases()
        self._begin("tokenize", None, at)

    def _on_tokenized(self, source: str, data: EventData, at: float) -> None:
        if self._is_in("tokenize", None):
            self.end(None, at)

    def _on_context_exhausted(self, source: str, data: EventData, at: float) -> None:
        if getattr(data, "during", None) == "prompt":
            self._on_tokenized(source, data, at)

    def _on_prefill_started(self, source: str, data: EventData, at: float) -> None:
        index = getattr(data, "index", None)
        self.drop_wire_phases()
        self._rename(index, "wait", "queue")
        self._begin("prefill", index, at)

    def _on_prefill_completed(self, source: str, data: EventData, at: float) -> None:
        if source != "wire" and self._is_in("prefill", index := getattr(data, "index", None)):
            self.end(index, at)

    def _on_generation_started(self, source: str, data: EventData, at: float) -> None:
        index = getattr(data, "index", None)
        if source != "wire":
            self.drop_wire_phases()
            if self._is_in("preempted", index):  # by a token that was already on its way
                self._resumes_in[index] = "decode"
                return
            # Nothing said when prefill began, so the time before was not all queueing.
            self._rename(index, "queue", "wait")
        self._begin("decode", index, at)

    def _on_preempted(self, source: str, data: EventData, at: float) -> None:
        index = getattr(data, "index", None)
        if (phase := self._open.get(index)) is not None and phase.name != self._preempted:
            self._resumes_in[index] = phase.name
        self._begin(self._preempted, index, at)

    def _on_resumed(self, source: str, data: EventData, at: float) -> None:
        index = getattr(data, "index", None)
        self._begin(self._resumes_in.pop(index, "unknown"), index, at)

    def _on_sequence_ended(self, source: str, data: EventData, at: float) -> None:
        self.end(getattr(data, "index", None), at)

    def _on_outcome(self, source: str, data: EventData, at: float) -> None:
        for index in list(self._open):
            self.end(index, at)

    def _on_rejected(self, source: str, data: EventData, at: float) -> None:
        self.drop_wire_phases()
        self._on_outcome(source, data, at)


# By kind of event. Each takes the phases, and the event's source, data and time.
RULES: dict[str, Callable[[Phases, str, EventData, float], None]] = {
    "request_queued": Phases._on_queued,
    "request_admitted": Phases._on_admitted,
    "prompt_processing_started": Phases._on_tokenizing,
    "tokenization_completed": Phases._on_tokenized,
    "tokenization_failed": Phases._on_tokenized,
    "context_exhausted": Phases._on_context_exhausted,
    "prefill_started": Phases._on_prefill_started,
    "prefill_completed": Phases._on_prefill_completed,
    "prefill_cancelled": Phases._on_sequence_ended,
    "prefill_failed": Phases._on_sequence_ended,
    "generation_started": Phases._on_generation_started,
    "cache_trim": Phases._on_preempted,
    "request_resumed": Phases._on_resumed,
    "generation_completed": Phases._on_sequence_ended,
    "generation_cancelled": Phases._on_sequence_ended,
    "generation_timed_out": Phases._on_sequence_ended,
    "generation_failed": Phases._on_sequence_ended,
    **dict.fromkeys(OUTCOME_KINDS, Phases._on_outcome),
    "request_rejected": Phases._on_rejected,
}
