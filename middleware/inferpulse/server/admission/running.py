"""The requests that hold a slot under a limit: what each is charged, and what is learnt from it."""

from collections import Counter

from inferpulse.server.admission.shares import Shares
from inferpulse.server.admission.sizes import SizeEstimates
from inferpulse.server.admission.ticket import Ticket

_SMOOTHING = 0.2


class RunningRequests:
    def __init__(self, shares: Shares, sizes: SizeEstimates) -> None:
        self.by_share: Counter[int] = Counter()
        self._shares, self._sizes = shares, sizes
        # Oldest first, each with whether its prompt has been learnt from.
        self._tickets: dict[Ticket, bool] = {}
        # How long a slot is held: by each share's requests, and under `None` by all.
        self._service_s: dict[int | None, float] = {}

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._tickets

    def add(self, ticket: Ticket) -> None:
        """It is charged at once, so that its tenant's next one waits its turn."""
        self._tickets[ticket] = False
        self.by_share[ticket.request.policy.share.number] += 1
        self._shares.start(ticket)
        self._charge(ticket)

    def remove(self, ticket: Ticket, now: float, *, served: bool) -> None:
        request, share = ticket.request, ticket.request.policy.share.number
        outputs: float = self._charge(ticket, is_over=True)
        del self._tickets[ticket]
        self.by_share[share] -= 1
        if not served:
            return
        if outputs:
            self._sizes.learn_output(ticket, outputs / request.choices)
        elif request.operation != "embeddings":
            outputs = ticket.all_output_tokens
            self._shares.charge(ticket, self._sizes.believable_tokens(ticket), outputs)
        for key in (share, None):
            mean = self._service_s.setdefault(key, now - ticket.since)
            self._service_s[key] += _SMOOTHING * (now - ticket.since - mean)

    def charge_all(self) -> None:
        for ticket in self._tickets:
            self._charge(ticket)

    def service_s(self, share: int | None, now: float) -> float:
        """How long a slot of that share's, or of any, takes to come free. If even the newest has
        run for longer than is usual, it is taken to be half way."""
        own = (t for t in reversed(self._tickets) if share in (None, t.request.policy.share.number))
        newest = next(own, None)
        return max(self._service_s.get(share, 0), 0 if newest is None else now - newest.since)

    def _charge(self, ticket: Ticket, *, is_over: bool = False) -> int:
        """Returns its outputs so far. One that ends before the app has taken it costs nothing."""
        progress = ticket.request.progress
        outputs, is_accepted = progress.outputs(), progress.is_accepted()
        # A response gives its prompt's size only at its end.
        is_open = is_accepted and not self._tickets[ticket]
        if is_open and (is_over or (outputs and progress.prompt().tokens)):
            self._tickets[ticket] = True
            self._sizes.learn_prompt(ticket)
        tokens = 0 if is_over and not is_accepted else self._sizes.believable_tokens(ticket)
        self._shares.charge(ticket, tokens, outputs)
        return outputs
