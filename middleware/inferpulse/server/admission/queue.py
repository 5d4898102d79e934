"""The waiting requests, in the order of priority, then of tokens served, then of arrival."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from inferpulse.server.admission.request_policy import BANDS, NEW_NAMES, REST, Share, share_of_name
from inferpulse.server.admission.shares import EvictionCandidate, Shares, queue_key
from inferpulse.server.admission.ticket import Ticket

MAX_KNOWN_NAMES = 4096
MAX_LISTED = 48

Level = tuple[int, int]


class Backlog(NamedTuple):
    """The waiting requests that go before another: how many, and up to `MAX_LISTED` of them."""

    requests: int = 0
    first: Sequence[Ticket] = ()


class _Line:
    """The requests of one share at one level, oldest first."""

    __slots__ = ("cost", "inner_share", "share", "tickets")

    def __init__(self, share: Share, inner_share: int) -> None:
        self.share, self.inner_share = share, inner_share
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()
        self.cost = 0.0

    @property
    def oldest(self) -> Ticket:
        return next(iter(self.tickets))


# By share, and then by inner share.
_Lines = dict[int, dict[int, _Line]]


class FairQueue:
    """A name that is not listed waits with all other new names until its second request. So a
    caller who invents a name for each request gets one share, and no more."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._levels: dict[Level, _Lines] = {}
        self._order: list[Level] = []
        self._tickets: dict[Ticket, _Line] = {}
        # With its first request, while that waits.
        self._known_names: OrderedDict[str, Ticket | None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._tickets)

    def __iter__(self) -> Iterator[Ticket]:
        """Oldest first."""
        return iter(self._tickets)

    def choose_share(self, ticket: Ticket) -> None:
        """Before `add`."""
        policy = ticket.request.policy
        if policy.share.number != REST:
            ticket.inner_share = policy.share.number
        else:
            ticket.inner_share = share_of_name(policy.unlisted)
        self._shares.arrive(policy.share, ticket.inner_share)
        if (name := policy.unlisted) is None:
            return
        if name not in self._known_names:
            self._known_names[name], ticket.inner_share = ticket, NEW_NAMES
            self._shares.arrive(policy.share, NEW_NAMES)
            if len(self._known_names) > MAX_KNOWN_NAMES:
                self._known_names.popitem(last=False)
            return
        first, self._known_names[name] = self._known_names[name], None
        self._known_names.move_to_end(name)
        if first is not None:
            self._leave_line(first, self._tickets[first])
            first.inner_share = ticket.inner_share
            self.add(first)

    def add(self, ticket: Ticket) -> None:
        share = ticket.request.policy.share
        if (lines := self._levels.get(ticket.level)) is None:
            lines = self._levels[ticket.level] = {}
            bisect.insort(self._order, ticket.level)
        own = lines.setdefault(share.number, {})
        if (line := own.get(ticket.inner_share)) is None:
            line = own[ticket.inner_share] = _Line(share, ticket.inner_share)
        line.share, line.tickets[ticket] = share, None  # a tenant's settings can change
        line.cost += ticket.cost
        self._tickets[ticket] = line

    def promote(self, ticket: Ticket) -> None:
        """A stranger's request takes the place that its policy gives it."""
        self._leave_line(ticket, self._tickets[ticket])
        ticket.level = ticket.request.policy.level
        self.add(ticket)

    def remove(self, ticket: Ticket) -> None:
        self._leave_line(ticket, self._tickets.pop(ticket))
        name = ticket.request.policy.unlisted
        if name is not None and self._known_names.get(name) is ticket:
            self._known_names[name] = None

    def first(self, is_capped: Callable[[Ticket], bool]) -> Ticket | None:
        """The next to be served, of the tenants that are under their own limit."""
        for level in self._order:
            best: tuple[float, float, Ticket] | None = None
            for lines in self._levels[level].values():
                line = self._least_served(lines)
                ticket, share = line.oldest, line.share
                rank = self._shares.lead(share.number, share.band), ticket.since
                is_better = best is None or rank < best[:2]
                if is_better and not (share.max_concurrent and is_capped(ticket)):
                    best = *rank, ticket
            if best is not None:
                return best[2]
        return None

    def after(self, first: Ticket, count: int) -> list[Ticket]:
        """A few that could go in its place: the oldest of each line, from its level down."""
        levels = self._order[bisect.bisect_left(self._order, first.level) :]
        lines = (
            line
            for level in levels
            for own in self._levels[level].values()
            for line in own.values()
        )
        tickets = (
            ticket for line in lines for ticket in itertools.islice(line.tickets, count // 2)
        )
        return [ticket for ticket in itertools.islice(tickets, count) if ticket is not first]

    def line_of(self, first: Ticket, count: int) -> Iterator[Ticket]:
        """It, and the next few of its tenant's."""
        return itertools.islice(self._tickets[first].tickets, count)

    def last(self) -> tuple[EvictionCandidate, Ticket]:
        """The least deserving: at the lowest level, the newest of the tenant that would be
        furthest ahead if all its requests were served."""
        shares, found = self._shares, []
        for lines in self._levels[self._order[-1]].values():
            line = max(
                lines.values(), key=lambda one: shares.inner_lead(one.inner_share) + one.cost
            )
            share, cost = line.share, sum(one.cost for one in lines.values())
            lead = shares.lead(share.number, share.band) + cost / share.weight
            found.append((lead, next(reversed(line.tickets))))
        lead, ticket = max(found, key=lambda one: (one[0], one[1].since))
        return EvictionCandidate(queue_key(ticket), lead), ticket

    def ahead_of(self, ticket: Ticket) -> Backlog:
        """Those that would go first if it came now, unless more arrive. Each other share is served
        until it has come as far as this one then has."""
        level, own, shares = ticket.level, self._tickets[ticket], self._shares
        # Each line, with the part of it that goes first.
        parts: list[tuple[_Line, float]] = []
        for higher in self._order[: bisect.bisect_left(self._order, level)]:
            parts += [(one, 1) for lines in self._levels[higher].values() for one in lines.values()]
        siblings, served = self._levels[level][own.share.number], own.cost - ticket.cost
        reached = shares.counters.get(own.inner_share) + served
        for line, count in zip(siblings.values(), shares.counters.get_each(siblings), strict=True):
            if line is not own and (due := min(reached - count, line.cost)) > 0:
                parts.append((line, due / line.cost))
                served += due
        reached = shares.lead(own.share.number, own.share.band) + served / own.share.weight
        for number, lines in self._levels[level].items():
            share = next(iter(lines.values())).share
            due = (reached - shares.lead(number, share.band)) * share.weight
            if lines is not siblings and due > 0:
                part = min(due / sum(line.cost for line in lines.values()), 1)
                parts += [(line, part) for line in lines.values()]
        counts = [(line, round(part * len(line.tickets))) for line, part in (*parts, (own, 1))]
        tickets = (
            t for line, n in counts for t in itertools.islice(line.tickets, n) if t is not ticket
        )
        return Backlog(sum(n for _, n in counts) - 1, list(itertools.islice(tickets, MAX_LISTED)))

    def older_than(self, time: float, *, worse_than: int) -> Iterator[Ticket]:
        """Of known callers, in worse bands than that."""
        older = itertools.takewhile(lambda ticket: ticket.since < time, self._tickets)
        return (ticket for ticket in older if ticket.band > worse_than and not ticket.is_behind_all)

    def better_strangers(self, first: Ticket) -> list[Ticket]:
        """The oldest of each level that would be before it, if the app had accepted them."""
        levels = (level for level in self._order if 0 <= level[0] - len(BANDS) < first.band)
        lines = (next(iter(self._levels[level].values())) for level in levels)
        return [self._least_served(own).oldest for own in lines]

    def count_of(self, share: int) -> int:
        return sum(len(line.tickets) for line in self._lines_of(share))

    def oldest_of(self, share: int) -> float | None:
        """When that tenant's longest-waiting request came."""
        return min((line.oldest.since for line in self._lines_of(share)), default=None)

    def _lines_of(self, share: int) -> Iterator[_Line]:
        return (line for level in self._levels.values() for line in level.get(share, {}).values())

    def _least_served(self, lines: dict[int, _Line]) -> _Line:
        if len(lines) == 1:
            return next(iter(lines.values()))
        counts = self._shares.counters.get_each(lines)
        if counts.count(least := min(counts)) == 1:
            return list(lines.values())[counts.index(least)]
        tied = itertools.compress(lines.values(), map(least.__eq__, counts))
        return min(tied, key=lambda line: line.oldest.since)

    def _leave_line(self, ticket: Ticket, line: _Line) -> None:
        del line.tickets[ticket]
        line.cost -= ticket.cost
        if line.tickets:
            return
        lines = self._levels[level := ticket.level]
        del lines[line.share.number][line.inner_share]
        if not lines[line.share.number]:
            del lines[line.share.number]
        if not lines:
            del self._levels[level], self._order[bisect.bisect_left(self._order, level)]
