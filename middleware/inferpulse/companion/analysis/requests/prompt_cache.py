"""What became of a request's prompts in the prefix cache. `analysis/cache/` works this out."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from inferpulse.schema.timeline import CACHE_COUNTS, Cache, MissedSeconds

MissKind = Literal["new", "evicted", "changed", "other"]


class Span(NamedTuple):
    start: int
    end: int
    kind: MissKind


class Missing(Struct, gc=False):
    """The tokens that one sequence has still to compute. After a preemption it computes them
    again, and that is no longer the miss's doing."""

    spans: list[Span]
    evicted_by: str | None

    def shares(
        self, start: int, end: int, weigh: Callable[[int, int], float]
    ) -> Iterator[tuple[MissKind, float]]:
        """Of a chunk's time. `weigh` takes a number of tokens, and those that come before them."""
        for span in self.spans:
            first, last = max(span.start, start), min(span.end, end)
            if first < last:
                yield span.kind, weigh(last - first, first) / weigh(end - start, start)

    def advance(self, computed: int) -> None:
        self.spans = [
            s._replace(start=max(s.start, computed)) for s in self.spans if s.end > computed
        ]


class PromptCache:
    __slots__ = ("_largest", "_prompts", "lookup", "missing", "seconds", "shared", "total")

    def __init__(self) -> None:
        self.total: Cache | None = None
        self.seconds: dict[MissKind, float] = {}
        # By the sequence's place among the request's.
        self.missing: dict[int, Missing] = {}
        # Of its last prompt, as a `Demand` has them.
        self.lookup = 0
        self.shared: tuple[tuple[int, int], ...] = ()
        self._prompts: set[int] = set()
        # Of each kind, the most tokens in one prompt. That prompt gives the details.
        self._largest: Counter[str] = Counter()

    def has(self, prompt: int) -> bool:
        return prompt in self._prompts

    def note_origin(self, lookup: int, shared: list[tuple[int, int]]) -> None:
        """The longest shared prefix stands for the others. The shortest is kept too, for a replay
        that lacks the sequence of the longest."""
        kept = shared[:1] + shared[1:][-1:]
        self.lookup, self.shared = lookup, tuple((lookup - other, end) for other, end in kept)

    def add(self, prompt: int, place: int, one: Cache, spans: list[Span]) -> None:
        self._prompts.add(prompt)
        self.missing[place] = Missing(spans, one.evicted_by)
        total = one if self.total is None else _sum_of(self.total, one)
        for kind, names in _DETAILS.items():
            if (tokens := getattr(one, kind)) > self._largest[kind]:
                self._largest[kind] = tokens
                total = replace(total, **{name: getattr(one, name) for name in names})
        self.total = total

    def for_timeline(self, prompt_tokens: int | None, *, is_timed: bool) -> Cache | None:
        """`None` if some of the prompts were not looked up, or their reports were lost."""
        if (total := self.total) is None:
            return None
        if prompt_tokens not in (None, sum(getattr(total, name) for name in CACHE_COUNTS)):
            return None
        seconds = {kind: round(s, 6) for kind, s in self.seconds.copy().items()}
        return replace(total, seconds=MissedSeconds(**seconds)) if is_timed else total


_DETAILS = {
    "evicted": ("evicted_by", "evicted_ago_s"),
    "changed": ("changed_at",),
    "other": ("other_reason",),
}


def _sum_of(total: Cache, one: Cache) -> Cache:
    hits = None
    if total.reused_by_size and one.reused_by_size:
        hits = list(map(sum, zip(total.reused_by_size, one.reused_by_size, strict=False)))
    counts = {name: getattr(total, name) + getattr(one, name) for name in CACHE_COUNTS}
    return replace(total, **counts, reused_by_size=hits)
