"""Counts the weighted tokens that each tenant has been served, as the Virtual Token Counter does
(Sheng and others, OSDI 2024). The tenant with the least goes next."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from inferpulse.server.admission.request_policy import (
    BANDS,
    NEW_NAMES,
    REST,
    SHARES,
    Share,
    share_of_name,
)
from inferpulse.server.admission.ticket import Ticket

OUTPUT_WEIGHT = 2
# After the shares come their floors: one for each band, and one for the shares within `REST`.
_INNER_FLOOR = SHARES + len(BANDS)
COUNTERS = _INNER_FLOOR + 1


class Counters(Protocol):
    """Numbers that all of a node's workers add to."""

    def get(self, number: int) -> float: ...

    def get_each(self, numbers: Iterable[int]) -> list[float]:
        return list(map(self.get, numbers))

    def add(self, number: int, amount: float) -> None: ...

    def lift(self, number: int, to: float) -> None:
        """Raise it to that value, unless it is there already."""


class LocalCounters(Counters):
    def __init__(self) -> None:
        self._values = [0.0] * COUNTERS

    def get(self, number: int) -> float:
        return self._values[number]

    def get_each(self, numbers: Iterable[int]) -> list[float]:
        return list(map(self._values.__getitem__, numbers))

    def add(self, number: int, amount: float) -> None:
        self._values[number] += amount

    def lift(self, number: int, to: float) -> None:
        self._values[number] = max(self._values[number], to)


class QueueKey(NamedTuple):
    """A waiting request, in the numbers that another worker needs to rank it."""

    band: int
    own_priority: int
    share: int
    share_band: int
    inner_share: int
    since: float


class EvictionCandidate(NamedTuple):
    """The request that a queue would give up first."""

    key: QueueKey
    # How far ahead its tenant would be, if all its requests in that queue were served.
    lead: float

    def deserves_less(self, other: "EvictionCandidate") -> bool:
        one, two = self.key, other.key
        if one[:2] != two[:2]:
            return one[:2] > two[:2]
        if one.inner_share == two.inner_share or self.lead == other.lead:
            return one.since > two.since
        return self.lead > other.lead


def queue_key(ticket: Ticket) -> QueueKey:
    """Each worker has strangers of its own, so between workers they have their policy's level."""
    level, share = ticket.request.policy[:2]
    return QueueKey(*level, share.number, share.band, ticket.inner_share, ticket.since)


class Shares:
    """A floor is the count of the last tenant to be chosen. One that arrives is lifted to it, so
    that being idle earns nothing."""

    def __init__(self, counters: Counters) -> None:
        self.counters = counters

    def lead(self, share: int, band: int) -> float:
        """How far a tenant is ahead of its due."""
        return self.counters.get(share) - self.counters.get(SHARES + band)

    def inner_lead(self, inner_share: int) -> float:
        get = self.counters.get
        return get(inner_share) - get(_INNER_FLOOR) if inner_share > REST else 0.0

    def rank(self, key: QueueKey) -> tuple[float, ...]:
        """The lowest goes first."""
        lead = self.lead(key.share, key.share_band)
        return key.band, key.own_priority, lead, self.inner_lead(key.inner_share), key.since

    def arrive(self, share: Share, inner_share: int) -> None:
        counters = self.counters
        counters.lift(share.number, counters.get(SHARES + share.band))
        if inner_share > REST:
            counters.lift(inner_share, counters.get(_INNER_FLOOR))

    def start(self, ticket: Ticket) -> None:
        counters, share = self.counters, ticket.request.policy.share
        counters.lift(SHARES + share.band, counters.get(share.number))
        if ticket.inner_share > REST:
            counters.lift(_INNER_FLOOR, counters.get(ticket.inner_share))

    def charge(self, ticket: Ticket, prompt_tokens: float, outputs: float) -> None:
        """Brings its charge up to those totals, or down."""
        policy, total = ticket.request.policy, prompt_tokens + OUTPUT_WEIGHT * outputs
        if not (amount := total - ticket.charged):
            return
        ticket.charged = total
        self.counters.add(policy.share.number, amount / policy.share.weight)
        if ticket.inner_share > REST:
            self.counters.add(ticket.inner_share, amount)
        if ticket.inner_share == NEW_NAMES:
            self.counters.add(share_of_name(policy.unlisted), amount)
