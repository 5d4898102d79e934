"""What adaptive admission knows: the engine's load, each priority's traffic, and what a waiting
request would add. It decides nothing."""

import math
from collections import deque
from collections.abc import Callable, Sequence

from inferpulse.server.admission.adaptive.admitted import AdmittedRequests
from inferpulse.server.admission.adaptive.load_snapshot import (
    Band,
    LoadSnapshot,
    Need,
    add_up,
    combine_bands,
)
from inferpulse.server.admission.adaptive.prefixes import Prefixes
from inferpulse.server.admission.adaptive.signal import EngineFacts, Signal
from inferpulse.server.admission.adaptive.step_times import PromptTime, StepTimes
from inferpulse.server.admission.adaptive.traffic import UNSTATED_TARGET_S, Traffic
from inferpulse.server.admission.queue import Backlog, FairQueue
from inferpulse.server.admission.request_policy import BANDS
from inferpulse.server.admission.sizes import SizeEstimates
from inferpulse.server.admission.ticket import Ticket

# The share of time in which a prompt that cannot be cut may put a better priority off target.
OVERRUN_SHARE = 0.02
# Of a first-token target. Decoding, and the request's own prompt, take the rest.
_FILLED_SHARE = 0.8
_MAX_PASSERS = 256


class Outlook:
    def __init__(
        self,
        engine: EngineFacts,
        peer_bands: Callable[[], list[Sequence[Band]]],
        sizes: SizeEstimates,
        queue: FairQueue,
        on_first_token: Callable[[Ticket, float], None],
    ) -> None:
        self.engine = engine
        self.times = times = StepTimes()
        self.admitted = AdmittedRequests(times, sizes, self)
        self.prefixes = Prefixes(lambda tokens: times.of_prompt(tokens).prefill_s)
        self.traffic = [Traffic() for _ in BANDS]
        self.signal = Signal(engine, self.admitted, times)
        # Of the waiting requests, as each was last priced.
        self.prompt_times: dict[Ticket, PromptTime] = {}
        # When the last prompt that outlasted a better priority's patience began, and the time after
        # it in which another would be too many.
        self.overrun_at, self.overrun_gap_s = -math.inf, 0.0
        self._peer_bands, self._sizes, self._queue = peer_bands, sizes, queue
        self._on_first_token = on_first_token
        # Accepted requests that passed others: when each came, when its target ends, and its band.
        self._passers: deque[tuple[float, float, int]] = deque(maxlen=_MAX_PASSERS)
        self._snapshot: LoadSnapshot | None = None
        self._snapshot_at = -math.inf

    def look(self, now: float) -> LoadSnapshot:
        if self._snapshot is not None and now == self._snapshot_at:
            return self._snapshot
        admitted, signal, has_engine = self.admitted, self.signal, self.signal.has_engine
        admitted.refresh(now, self.engine.steps, has_engine=has_engine)
        signal.update(now, has_engine)
        for traffic, band in zip(self.traffic, admitted.bands, strict=True):
            traffic.describe(band, admitted.token_s, now)
        bands: Sequence[Band] = admitted.bands
        if self.engine.shared and (theirs := self._peer_bands()):
            bands = combine_bands([bands, *theirs])
        total = add_up(bands)
        self._snapshot = snapshot = LoadSnapshot(signal.resources(now, total), bands, total)
        self._snapshot_at = now
        while self._passers and self._passers[0][1] <= now:
            came_at, _, number = self._passers.popleft()
            if self._would_still_wait(came_at, number, snapshot):
                self.traffic[number].at_risk_at = now
        return snapshot

    def changed(self) -> None:
        self._snapshot = None

    def tick(self, now: float) -> None:
        self.times.refresh(self.engine.step_models, self.engine.chunking)
        self.changed()
        workers = 1 + len(self._peer_bands()) if self.engine.shared else 1
        self.prefixes.tick(self.look(now).resources.kv_capacity / workers, now)

    def arrive(self, ticket: Ticket, now: float) -> Need:
        self.admitted.bands[ticket.band].waiting += 1
        self.changed()
        return self.need(ticket, self.look(now), self.prefixes.arrive(ticket))

    def stop_waiting(self, ticket: Ticket, *, is_admitted: bool) -> None:
        self.admitted.bands[ticket.band].waiting -= 1
        self.prefixes.stop_waiting(ticket)
        time = self.prompt_times.pop(ticket)
        if is_admitted:
            self.admitted.add(ticket, time)
        self.changed()

    def leave(self, ticket: Ticket, now: float, *, served: bool) -> None:
        self.admitted.remove(ticket, now)
        self.prefixes.release(ticket, now)
        progress, target = ticket.request.progress, ticket.request.policy.targets.token_time_s
        first_at, gaps = progress.first_token_at(), progress.outputs() / ticket.request.choices - 1
        if served and target and first_at is not None and now - first_at > target * gaps > 0:
            self.fell_behind(ticket, now)
        self.changed()

    def need(self, ticket: Ticket, snapshot: LoadSnapshot, coming: float = 0) -> Need:
        """Prices a waiting request as the cache is now. That share of its prompt is `coming` to the
        cache with one that waits before it."""
        admitted, total, outputs = self.admitted, snapshot.total, ticket.output_tokens
        cached, held = self.prefixes.match(ticket)
        self._sizes.match(ticket, max(cached, coming), max(held, coming))
        tokens, sequences = ticket.uncached_tokens, total.sequences + ticket.sequences
        time = self.times.of_prompt(tokens, ticket.prompt_tokens - tokens)
        self.prompt_times[ticket] = time
        step_s = self.times.step_s(sequences, total.context + ticket.prompt_tokens)
        token_s, holding_s = step_s * admitted.steps_per_token, math.inf
        if time.is_seen and ticket.is_output_learnt:
            holding_s = time.prefill_s + outputs * max(token_s, admitted.token_s)
        return Need(
            ticket.band,
            ticket.sequences,
            ticket.kv_tokens,
            ticket.kv_tokens * ticket.least_share / ticket.request.choices,
            min(total.kv_growth + admitted.growth_of(ticket), sequences * outputs),
            time if time.is_seen else PromptTime(),
            token_s,
            holding_s,
        )

    def cost_s(self, ticket: Ticket, snapshot: LoadSnapshot) -> float:
        """The engine's time that it takes: for its prompt, and its share of the steps after."""
        resources, outputs = snapshot.resources, ticket.output_tokens
        tokens = ticket.kv_tokens + ticket.sequences * outputs / 2
        share = max(tokens / resources.kv_capacity, ticket.sequences / resources.slots)
        return self.prompt_times[ticket].prefill_s + share * outputs * self.admitted.token_s

    def note_backlog(self, band: int, ahead: Backlog, target_s: float, now: float) -> LoadSnapshot:
        """Prompts that fill a request's time even at the engine's best rate are as good as a miss,
        and are known much sooner."""
        times, seconds = self.times, self.look(now).total.blocking_s
        if (full := times.of_prompt(times.chunk_tokens)).is_seen:
            tokens = sum(one.uncached_tokens * one.least_share for one in ahead.first)
            seconds += full.prefill_s * tokens / times.chunk_tokens / times.ranks
            if seconds > _FILLED_SHARE * target_s:
                self.traffic[band].note_miss(now)
                self.changed()
        return self.look(now)

    def alone_s(self, time: PromptTime) -> float:
        """Its first token's time on an idle engine, or 0 if that is not known."""
        return time.prefill_s + time.steps * self.times.step_s(1, 0) if time.is_seen else 0.0

    # What the admitted requests tell.

    def accepted(self, ticket: Ticket, time: PromptTime, now: float) -> None:
        request, band = ticket.request, ticket.band
        self.prefixes.hold(ticket)
        self.traffic[band].accept(ticket, time.prefill_s, self.alone_s(time), now)
        patience_s = min((one.patience_s for one in self.admitted.bands[:band]), default=math.inf)
        if (overrun_s := time.blocking_s - patience_s) > 0 and time.is_seen:
            self.overrun_at, self.overrun_gap_s = now, overrun_s / OVERRUN_SHARE
        if self._queue and band != BANDS[-1]:
            target = request.policy.targets.first_token_s or UNSTATED_TARGET_S
            self._passers.append((request.received_at, request.received_at + target, band))

    def first_token_came(self, ticket: Ticket, time: PromptTime, at: float) -> None:
        self.signal.first_tokens.add(ticket.uncached_tokens, at - ticket.since)
        self._on_first_token(ticket, at)
        target = ticket.request.policy.targets.first_token_s or math.inf
        if (late_s := at - ticket.request.received_at - target) > 0:
            self.prefixes.note_miss(ticket, late_s, at)
            # A prompt that is too long for its target on an idle engine says nothing of the load.
            if self.alone_s(time) < target:
                self.traffic[ticket.band].note_miss(at)

    def fell_behind(self, ticket: Ticket, now: float) -> None:
        self.traffic[ticket.band].slow_at = now

    def _would_still_wait(self, came_at: float, band: int, snapshot: LoadSnapshot) -> bool:
        """Whether a request that came then would wait yet, in the order of arrival: worse ones that
        came before it do, and the engine could not start them all."""
        slots, resources = snapshot.free_slots, snapshot.resources
        tokens = min(snapshot.free_tokens, resources.prefill_tokens - snapshot.total.prefill_tokens)
        for ticket in self._queue.older_than(came_at, worse_than=band):
            slots, tokens = slots - ticket.sequences, tokens - ticket.kv_tokens
            if slots < 0 or tokens < 0 or resources.is_blocked:
                return True
        return False
