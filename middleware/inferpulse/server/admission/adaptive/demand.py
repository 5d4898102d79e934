"""What one priority's recent traffic has needed."""

import math
from collections import deque

from inferpulse.server.admission.ticket import Ticket

# With no request for this long, its traffic has stopped.
RECENT_S = 30.0
# Demand is what its arrivals ask for, which follows a rise soon and counts the refused too, or the
# mean of what it has had running and waiting, if that is more.
_ARRIVALS_S, _MEAN_S = 6.0, 20.0
# Traffic that has just begun is taken to need at least this share of what worse priorities run.
_NEW_FOR_S, _NEW_SHARE = 5.0, 0.15
_SMOOTHING = 0.1
_TARGETS_KEPT = 64


class RecentDemand:
    def __init__(self) -> None:
        # The mean KV tokens of a sequence, and the mean time for which it holds a slot.
        self.tokens = 0.0
        self.holding_s: float | None = None
        self._sequences = 0.0
        # The output tokens that have been asked for, the older ones counting less.
        self._asked = 0.0
        self._seen_at = self._began_at = -math.inf
        self._targets: deque[float] = deque(maxlen=_TARGETS_KEPT)
        self._tightest = math.inf

    def arrive(self, ticket: Ticket, now: float) -> None:
        tokens = ticket.prompt_tokens + ticket.output_tokens / 2
        self.tokens += (_SMOOTHING if self.tokens else 1) * (tokens - self.tokens)
        self._asked += ticket.request.choices * ticket.output_tokens
        self._began_at = now if now - self._seen_at >= RECENT_S else self._began_at
        self._seen_at = now
        self._targets.append(ticket.request.policy.targets.first_token_s or math.inf)
        self._tightest = min(self._targets)

    def note_holding(self, seconds: float) -> None:
        mean = seconds if self.holding_s is None else self.holding_s
        self.holding_s = mean + _SMOOTHING * (seconds - mean)

    def sample(self, sequences: float, elapsed: float, now: float) -> None:
        """Of those that run or wait now."""
        self._asked *= math.exp(-elapsed / _ARRIVALS_S)
        self._sequences += -math.expm1(-elapsed / _MEAN_S) * (sequences - self._sequences)
        if sequences:
            self._seen_at = now

    def mean(self, now: float, worse_running: float, token_s: float) -> float:
        """Above 0 for as long as its traffic is recent."""
        if now - self._seen_at >= RECENT_S:
            return 0.0
        guess = _NEW_SHARE * worse_running if now - self._began_at < _NEW_FOR_S else 0
        window_s = -_ARRIVALS_S * math.expm1(-(now - self._began_at + 1) / _ARRIVALS_S)
        return max(self._asked / window_s * token_s, self._sequences, guess, 1e-3)

    def first_token_target(self, now: float) -> float:
        return self._tightest if now - self._seen_at < RECENT_S else math.inf
