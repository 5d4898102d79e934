"""The waiting requests, in the order of priority, then of tokens served, then of arrival."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from inferpulse.server.admission.request_policy import NEW_NAMES, REST, Share, share_of_name
from inferpulse.server.admission.shares import OUTPUT_WEIGHT, EvictionCandidate, Shares, queue_key
from inferpulse.server.admission.ticket import Ticket

MAX_KNOWN_NAMES = 4096

Level = tuple[int, int]


class Backlog(NamedTuple):
    """Some waiting requests, added up."""

    requests: float = 0.0
    sequences: float = 0.0
    uncached_tokens: float = 0.0
    # Of their prompts and their expected output.
    kv_tokens: float = 0.0


def _kv_tokens(ticket: Ticket) -> float:
    return ticket.prompt_tokens + ticket.request.choices * ticket.output_tokens


class _Line:
    """The requests of one share at one level, oldest first."""

    __slots__ = ("cost", "inner_share", "kv_tokens", "sequences", "share", "tickets", "uncached")

    def __init__(self, share: Share, inner_share: int) -> None:
        self.share, self.inner_share = share, inner_share
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()
        self.cost = self.sequences = self.uncached = self.kv_tokens = 0.0

    def count(self, ticket: Ticket, sign: int) -> None:
        choices = ticket.request.choices
        self.sequences += sign * choices
        self.uncached += sign * ticket.uncached_tokens
        self.kv_tokens += sign * _kv_tokens(ticket)
        self.cost += sign * (
            ticket.uncached_tokens + OUTPUT_WEIGHT * choices * ticket.output_tokens
        )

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
        policy = ticket.request.policy
        if (lines := self._levels.get(policy.level)) is None:
            lines = self._levels[policy.level] = {}
            bisect.insort(self._order, policy.level)
        own = lines.setdefault(policy.share.number, {})
        if (line := own.get(ticket.inner_share)) is None:
            line = own[ticket.inner_share] = _Line(policy.share, ticket.inner_share)
        line.tickets[ticket] = None
        line.count(ticket, 1)
        self._tickets[ticket] = line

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
        levels = self._order[bisect.bisect_left(self._order, first.request.policy.level) :]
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

    def smaller_behind(self, first: Ticket, count: int) -> list[Ticket]:
        """Of the next few in its line, the one that needs least KV room, if less than it does."""
        smallest = min(itertools.islice(self._tickets[first].tickets, count), key=_kv_tokens)
        return [] if smallest is first else [smallest]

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
        """For the newest of its line: those that will go first, unless more arrive. Each other
        share is served until it has come as far as this one then has."""
        level, own, shares = ticket.request.policy.level, self._tickets[ticket], self._shares
        alone = _Line(own.share, own.inner_share)
        alone.count(ticket, 1)
        # Each line, with the part of it that goes first. The ticket itself is taken off.
        parts: list[tuple[_Line, float]] = [(own, 1), (alone, -1)]
        for higher in self._order[: bisect.bisect_left(self._order, level)]:
            parts += [(one, 1) for lines in self._levels[higher].values() for one in lines.values()]
        siblings, served = self._levels[level][own.share.number], own.cost - alone.cost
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
        requests, sequences, uncached, kv_tokens = -1.0, 0.0, 0.0, 0.0
        for line, part in parts:
            requests += part * len(line.tickets)
            sequences += part * line.sequences
            uncached += part * line.uncached
            kv_tokens += part * line.kv_tokens
        return Backlog(max(requests, 0), max(sequences, 0), max(uncached, 0), max(kv_tokens, 0))

    def oldest_of(self, share: int) -> float | None:
        """When that tenant's longest-waiting request came."""
        lines = (line for level in self._levels.values() for line in level.get(share, {}).values())
        return min((line.oldest.since for line in lines), default=None)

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
        line.count(ticket, -1)
        if line.tickets:
            return
        level = ticket.request.policy.level
        lines = self._levels[level]
        del lines[line.share.number][line.inner_share]
        if not lines[line.share.number]:
            del lines[line.share.number]
        if not lines:
            del self._levels[level], self._order[bisect.bisect_left(self._order, level)]
