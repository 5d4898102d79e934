"""One rank's prefix cache, followed from its reports. Pure: each report brings its time.

What was reused, and how much was evicted, are the engine's facts. Whose tokens went, and what a
cache of another size would hold, come from taking the least recently used to go first.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from inferpulse.companion.analysis.cache.memory import MAX_USES, PrefixMemory, Stretch, Use
from inferpulse.companion.analysis.cache.writers import Writers
from inferpulse.schema.cache import (
    PIECE,
    SIZES,
    CacheShape,
    Evicted,
    LookedUp,
    OtherReason,
    Released,
)
from inferpulse.schema.kinds.kv_cache import CacheEviction

# It remembers a little more than the largest size on the curve, within these. Ranks share them.
LEAST_TOKENS, MOST_TOKENS = 2**22, 2**26
# After reports were lost, a prompt that looks new may have been among them. Few conversations
# pause for longer than this.
DOUBT_S = 900.0
_MAX_WRITES = 4 * MAX_USES
_MAX_DIGESTS = 16_384
_MAX_EVENT_TENANTS = 32


class Missed(NamedTuple):
    """Tokens that were seen before and not reused. With no reason, they were evicted."""

    start: int
    end: int
    reason: OtherReason | None
    use: Use | None = None


class Found(NamedTuple):
    # The tokens that this rank had seen.
    seen: int
    missed: list[Missed]
    evicted_by: str | None
    evicted_at: float | None
    # The rest of the prompt may have been seen too: its first piece was, or reports were lost.
    is_forgotten: bool
    is_doubtful: bool
    reused_by_size: list[int] | None
    # The lookups of the sequences that it begins as, each with the tokens in common.
    shared: list[tuple[int, int]]


class _Running(NamedTuple):
    use: Use
    # Its whole prompt's. The use loses those that others take over.
    marks: bytes


class RankCache:
    def __init__(self, shape: CacheShape, doubt_until: float) -> None:
        self.shape = shape
        self.key_id: int | None = None
        self._doubt_until = doubt_until
        self.memory = PrefixMemory()
        self._writers = Writers()
        self._running: OrderedDict[int | str, _Running] = OrderedDict()
        self._running_pieces = 0
        self._digests: OrderedDict[int, None] = OrderedDict()
        self._evictions = 0
        # A use that was released before this many writes has been through a reset.
        self._cleared_at = 0
        # Applied once the lookups of the same step have taken what they reuse.
        self._pending: Evicted | None = None
        # For the next events: the tokens evicted, each tenant's part, and its oldest use's time.
        self._untold_tokens = 0
        self._victims: Counter[str | None] = Counter()
        self._victims_since: dict[str | None, int] = {}

    def look_up(self, report: LookedUp, tenant: str | None, ranks: int, number: int = 0) -> Found:
        self.shape, self.key_id = report.shape, report.key_id
        if report.key in self._running:
            self._abandon(report.key)
        stretches = self.memory.match(report.marks)
        found = self._judge(report, stretches)
        size = report.prompt_tokens
        use = Use(report.marks, 0, size, self._in_blocks(size), tenant, number)
        self.memory.add(use, stretches)
        self._running[report.key] = _Running(use, report.marks)
        self._running_pieces += size // PIECE + 1
        self._writers.add(tenant, size - report.cached_tokens)
        self._digests[report.digest] = None
        self._keep_to_limits(ranks)
        return found

    def release(self, report: Released) -> None:
        self._settle()
        if (running := self._running.pop(report.key, None)) is None:
            return
        size = running.use.prompt_end
        self._running_pieces -= size // PIECE + 1
        # Others may have taken over its head while it ran, and it has used all of it until now.
        marks, tenant = running.marks + report.marks, running.use.tenant
        self._writers.add(tenant, report.tokens - size)
        use = Use(marks, 0, size, self._in_blocks(report.tokens), tenant, running.use.lookup)
        self.memory.add(use, self.memory.match(marks))
        self._close(use, use.end)
        self._close(running.use, 0)

    def note_evicted(self, report: Evicted) -> None:
        self._settle()
        self._evictions += report.tokens
        self._pending = report

    def clear(self, at: float) -> None:
        self._settle()
        self._writers.add(None, 1)
        self._cleared_at = self._writers.writes
        for _ in self.memory.evict(self.memory.resident_tokens, at):
            pass

    def lose(self, at: float) -> None:
        """Reports are missing."""
        self._doubt_until = at + DOUBT_S
        for key in list(self._running):
            self._abandon(key)

    def take_evictions(self) -> Iterator[CacheEviction]:
        """The engine's count since the last call, divided among the tenants whose tokens went."""
        self._settle()
        block = self.shape.block_size
        blocks, self._untold_tokens = divmod(self._untold_tokens, block)
        victims, self._victims = self._victims, Counter()
        since, self._victims_since = self._victims_since, {}
        left = victims.total()
        for tenant, weight in victims.most_common(_MAX_EVENT_TENANTS):
            share = blocks * weight // left
            blocks, left = blocks - share, left - weight
            if share:
                by = self._writers.most_since(since[tenant])
                yield CacheEviction(share, share * block, tenant, by)
        if blocks:
            yield CacheEviction(blocks, blocks * block)

    def _judge(self, report: LookedUp, stretches: list[Stretch]) -> Found:
        reused, matched = report.cached_tokens, stretches[-1].end if stretches else 0
        is_repeat = report.prompt_tokens - matched < PIECE and report.digest in self._digests
        seen = report.prompt_tokens if is_repeat else max(matched, reused)
        missed = [one for one in self._missed(report, stretches, seen) if one.start < one.end]
        evicted = [one for one in missed if one.reason is None]
        by = at = None
        if evicted and (use := max(evicted, key=lambda one: one.end - one.start).use):
            by = self._writers.most_since(use.writes)
            at = self._pending.at if self._pending and use.resident else use.evicted_at
        is_forgotten = self.memory.has_forgotten(report.marks, matched)
        # One that goes on from the end of a known prompt is that conversation's next turn.
        goes_on = stretches and matched + 2 * PIECE >= stretches[-1].use.prompt_end
        is_doubtful = report.at < self._doubt_until and not goes_on
        hits = None
        if self.shape.kind == "lru" and not is_doubtful:
            hits = self._reused_by_size(stretches, reused, evicted, is_forgotten=is_forgotten)
        shared = [(use.lookup, end) for use, _, end in stretches]
        return Found(seen, missed, by, at, is_forgotten, is_doubtful, hits, shared)

    def _missed(self, report: LookedUp, stretches: list[Stretch], seen: int) -> Iterator[Missed]:
        reused, matched = report.cached_tokens, stretches[-1].end if stretches else 0
        whole = self._in_blocks(min(matched, report.prompt_tokens - 1)) - self.shape.margin_tokens
        allowed = max(min(whole, self._in_blocks(report.limit)), reused)
        for use, start, end in stretches:
            start, end = max(start, reused), min(end, allowed)
            held = end if use.place is None else min(max(use.end, start), end)
            yield Missed(start, held, self._reason(use), use)
            # Its sequence ended within a block, or before its prompt had been computed.
            is_short = end - use.end <= self.shape.block_size
            yield Missed(max(held, start), end, "partial_block" if is_short else "unknown")
        yield Missed(allowed, whole, "bypassed")
        yield Missed(max(allowed, whole), seen, "partial_block")

    def _reason(self, use: Use) -> OtherReason | None:
        if use.place is None:
            return "being_computed"
        if use.writes < self._cleared_at:
            return "reset"
        if (kind := self.shape.kind) == "hybrid_cache" or kind == "offload":
            return kind
        return None if self._evictions > use.evictions else "unknown"

    def _reused_by_size(
        self, stretches: list[Stretch], reused: int, evicted: list[Missed], *, is_forgotten: bool
    ) -> list[int]:
        """A smaller cache hits no more than this one did, and a larger one no less."""
        # For each token, the size that holds it is its place in the prompt plus this.
        depths = [(self.memory.depth(use) - start, start, end) for use, start, end in stretches]
        most, hits = evicted[-1].end if evicted else reused, []
        for size in SIZES:
            room = int(size * self.shape.capacity_tokens)
            if is_forgotten and size > 1 and room > self.memory.remembered_tokens:
                break
            cuts = (max(room - depth, start) for depth, start, end in depths if depth + end > room)
            fits = self._in_blocks(next(cuts, most))
            if size == 1:
                hits.append(reused)
            else:
                hits.append(min(fits, reused) if size < 1 else max(min(fits, most), reused))
        return hits

    def _settle(self) -> None:
        if (report := self._pending) is None:
            return
        memory, tokens, self._pending = self.memory, report.tokens, None
        self._untold_tokens += tokens
        if self.shape.kind != "lru":
            return
        # What is left corrects the errors that counting alone would add up.
        excess = (
            tokens if report.idle_tokens is None else memory.resident_tokens - report.idle_tokens
        )
        taken = list(memory.evict(excess, report.at))
        if not taken and (following := memory.next_to_go()) is not None:
            taken = [(following, 1)]
        total = sum(count for _, count in taken)
        for use, count in taken:
            self._victims[use.tenant] += max(tokens * count // total, 1)
            self._victims_since.setdefault(use.tenant, use.writes)

    def _close(self, use: Use, end: int) -> None:
        use.evictions, use.writes = self._evictions, self._writers.writes
        self.memory.release(use, end)

    def _abandon(self, key: int | str) -> None:
        """Its end was not reported."""
        self.release(Released(0.0, key, b"", self._running[key].use.prompt_end))

    def _keep_to_limits(self, ranks: int) -> None:
        wanted = int((SIZES[-1] + 1) * self.shape.capacity_tokens)
        tokens, uses = min(max(wanted, LEAST_TOKENS), MOST_TOKENS // ranks), MAX_USES // ranks
        while self._running and (
            len(self._running) > uses // 2 or self._running_pieces * PIECE > MOST_TOKENS // ranks
        ):
            self._abandon(next(iter(self._running)))
        self.memory.forget_beyond(tokens, uses)
        if len(self._digests) > _MAX_DIGESTS // ranks:
            self._digests.popitem(last=False)
        if len(self._writers) > _MAX_WRITES // ranks:
            self._writers.forget_before(self._writers.writes - _MAX_WRITES // ranks * 3 // 4)

    def _in_blocks(self, tokens: int) -> int:
        return tokens - tokens % self.shape.block_size
