"""Tells the callers that the app has accepted from the rest. We sit outside the app's auth, so a
stranger's request waits behind all others, and nothing that it says of itself is believed."""

from collections import OrderedDict

from inferpulse.server.admission.request_policy import BANDS
from inferpulse.server.admission.ticket import Ticket

MAX_CREDENTIALS = 65_536
# A new caller must be served once to be known. So a stranger takes its own place in the queue when
# others have been passing it for this long, or for that share of its first-token target.
PASSED_FOR_S, PASSED_SHARE = 1.0, 0.25


class Strangers:
    def __init__(self) -> None:
        # Their requests that wait, oldest first.
        self.waiting: dict[Ticket, None] = {}
        # Those that are still behind all others, each with the time at which it will not be.
        self._behind: dict[Ticket, float | None] = {}
        self._accepted: OrderedDict[int, None] = OrderedDict()
        self._has_accepted_any = False

    def knows(self, credential: int | None) -> bool:
        return credential is None or credential in self._accepted

    def believes(self, ticket: Ticket) -> bool:
        """Until the app has accepted somebody, there is nobody whom a false claim could harm."""
        return self.knows(ticket.request.credential) or not self._has_accepted_any

    def arrive(self, ticket: Ticket) -> None:
        """Gives it its level."""
        ticket.level = band, own = ticket.request.policy.level
        if not self.knows(ticket.request.credential):
            ticket.level = band + len(BANDS), own
            self.waiting[ticket] = self._behind[ticket] = None

    def leave(self, ticket: Ticket) -> None:
        self.waiting.pop(ticket, None)
        self._behind.pop(ticket, None)

    def note_answer(self, credential: int | None, *, is_accepted: bool) -> list[Ticket]:
        """Returns the waiting requests that now take their own places."""
        self._has_accepted_any |= is_accepted
        if credential is None:
            return []
        was_known = self.knows(credential)
        self._accepted.pop(credential, None)
        if not is_accepted:
            return []
        self._accepted[credential] = None
        if len(self._accepted) > MAX_CREDENTIALS:
            self._accepted.popitem(last=False)
        own = [] if was_known else [t for t in self.waiting if t.request.credential == credential]
        moved = [ticket for ticket in own if ticket in self._behind]
        for ticket in own:
            self.leave(ticket)
        return moved

    def passed_long_enough(self, now: float, served_at: float) -> list[Ticket]:
        """`served_at` is when a known caller was last admitted."""
        due = []
        for ticket, until in self._behind.items():
            if until is None and served_at >= ticket.since:
                target = ticket.request.policy.targets.first_token_s or PASSED_FOR_S / PASSED_SHARE
                until = self._behind[ticket] = served_at + min(PASSED_FOR_S, PASSED_SHARE * target)
            if until is not None and now >= until:
                due.append(ticket)
        for ticket in due:
            del self._behind[ticket]
        return due
