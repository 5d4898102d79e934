"""The waiting requests that have a first-token target, and how much of their time is gone."""

import heapq
import itertools

from inferpulse.server.admission.ticket import Ticket

_NEWEST = 16


class Deadlines:
    def __init__(self) -> None:
        # When each would have to start on an idle engine.
        self.latest: dict[Ticket, float] = {}
        # By the time at which half of that wait is gone. It has some that no longer wait.
        self._by_half_time: list[tuple[float, int, Ticket]] = []
        self._order = itertools.count()

    def add(self, ticket: Ticket, latest: float) -> None:
        self.latest[ticket] = latest
        entries = self._by_half_time
        if len(entries) > 2 * len(self.latest):
            entries[:] = sorted(entry for entry in entries if entry[2] in self.latest)
        heapq.heappush(entries, ((ticket.since + latest) / 2, next(self._order), ticket))

    def has_used(self, ticket: Ticket, share: float, now: float) -> bool:
        """That share of the time for which it can wait. Never, if it has no target."""
        latest = self.latest.get(ticket)
        return latest is not None and now - ticket.since >= share * (latest - ticket.since)

    def any_can_make_it(self, now: float, *, besides: Ticket) -> bool:
        """Of the newest few, strangers aside."""
        newest = itertools.islice(reversed(self.latest.items()), _NEWEST)
        return any(at > now and not (one is besides or one.is_behind_all) for one, at in newest)

    def most_urgent(self, now: float) -> Ticket | None:
        """The first to have used half of its time."""
        entries = self._by_half_time
        while entries and entries[0][2] not in self.latest:
            heapq.heappop(entries)
        return entries[0][2] if entries and entries[0][0] <= now else None
