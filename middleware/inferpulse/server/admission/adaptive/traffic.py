"""One priority's recent traffic, and how it has fared. Only what the app has accepted counts."""

import math
from collections import deque

from inferpulse.server.admission.adaptive.load_snapshot import Band
from inferpulse.server.admission.ticket import Ticket

# With no request for this long, its traffic has stopped.
RECENT_S = 60.0
# A request with no first-token target is taken to have this one, where room is kept for it.
UNSTATED_TARGET_S = 5.0
# The first follows a rise soon, and the second remembers a burst.
_RATE_WINDOWS_S = 4.0, 20.0
_SMOOTHING = 0.1
_LEAST_HOLDING_S = 0.05
_PATIENCE_SAMPLES, _IMPATIENT_SHARE = 32, 0.15
# However long its own prompts take, it is taken to have this share of its target to spare.
_LEAST_PATIENCE = 0.2


class Traffic:
    def __init__(self) -> None:
        self.at_risk_at = self.missed_at = self.slow_at = -math.inf
        # The means of a sequence's output, its KV tokens, and its prompt's time.
        self.outputs = self.kv_tokens = self.prefill_s = 0.0
        self._counts = [0.0] * len(_RATE_WINDOWS_S)
        self._seen_at = self._began_at = -math.inf
        self._patiences: deque[float] = deque(maxlen=_PATIENCE_SAMPLES)
        self._patience_s = math.inf

    def accept(self, ticket: Ticket, prefill_s: float, alone_s: float, now: float) -> None:
        """`alone_s` is its first token's time on an idle engine."""
        if now - self._seen_at >= RECENT_S:
            self._began_at = now
            self._patiences.clear()
        self._counts = [count + ticket.sequences for count in self._decayed(now)]
        self._seen_at = now
        weight = max(_SMOOTHING, 1 / (len(self._patiences) + 1))
        tokens = ticket.kv_tokens / ticket.sequences + ticket.output_tokens / 2
        self.outputs += weight * (ticket.output_tokens - self.outputs)
        self.kv_tokens += weight * (tokens - self.kv_tokens)
        self.prefill_s += weight * (prefill_s / ticket.sequences - self.prefill_s)
        target = ticket.request.policy.targets.first_token_s or UNSTATED_TARGET_S
        self._patiences.append(max(target - alone_s, _LEAST_PATIENCE * target))
        self._patience_s = sorted(self._patiences)[int(_IMPATIENT_SHARE * len(self._patiences))]

    def note_miss(self, now: float) -> None:
        self.at_risk_at = self.missed_at = now

    def describe(self, band: Band, token_s: float, now: float) -> None:
        """Fills in that band's fields of recent traffic."""
        band.at_risk_ago_s, band.missed_ago_s = now - self.at_risk_at, now - self.missed_at
        band.slow_ago_s = now - self.slow_at
        if now - self._seen_at >= RECENT_S:
            band.arrival_rate = band.demand = band.demand_tokens = 0.0
            band.patience_s = math.inf
            return
        age_s = now - self._began_at + 1
        counts = zip(self._decayed(now), _RATE_WINDOWS_S, strict=True)
        band.arrival_rate = max(n / -span / math.expm1(-age_s / span) for n, span in counts)
        holding_s = max(self.outputs * token_s, _LEAST_HOLDING_S)
        band.demand = band.arrival_rate * holding_s
        band.demand_tokens, band.patience_s = band.demand * self.kv_tokens, self._patience_s

    def _decayed(self, now: float) -> list[float]:
        counts = zip(self._counts, _RATE_WINDOWS_S, strict=True)
        return [count * math.exp((self._seen_at - now) / span) for count, span in counts]
