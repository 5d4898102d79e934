"""One request's lost time, added up by cause and culprit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from inferpulse.requests.costs import NOTABLE_DELAY_S, Cause, Delay
from inferpulse.steps.losses import Loss
from inferpulse.steps.model import PAUSE_S

if TYPE_CHECKING:
    from inferpulse.steps.account import Account

# A timeline names this many requests, and as many tenants besides.
MAX_NAMED = 64
SHORTEST_DELAY_S = 0.01
_MAX_ENTRIES = 3 * MAX_NAMED

_Key = tuple[Cause, "Account | None", str | None]


@dataclass(slots=True)
class _Entry:
    seconds: float
    first_at: float
    collecting_s: float = 0.0


class Tally:
    __slots__ = ("_entries",)

    def __init__(self) -> None:
        self._entries: dict[_Key, _Entry] = {}

    def add(self, loss: Loss, start: float, end: float) -> None:
        """The part of `loss` from `start` to `end`."""
        key = loss.cause, loss.culprit, loss.tenant
        if (entry := self._entries.get(key)) is None:
            if len(self._entries) >= _MAX_ENTRIES:
                self._merge_small_ones(0)
            entry = self._entries.setdefault(key, _Entry(0.0, start))
        entry.seconds += end - start
        entry.first_at = min(entry.first_at, start)
        entry.collecting_s += loss.collecting * (end - start)

    def copy(self) -> "Tally":
        twin = Tally()
        twin._entries = {key: replace(entry) for key, entry in self._entries.items()}
        return twin

    def to_delays(self, received_at: float) -> tuple[Delay, ...]:
        """Largest first. It uses the tally up."""
        # Beside one that is named, a somewhat smaller one is worth naming too.
        names_one = any(key[1] and e.seconds >= NOTABLE_DELAY_S for key, e in self._entries.items())
        self._merge_small_ones(NOTABLE_DELAY_S / (2 if names_one else 1))
        return tuple(
            Delay(
                cause,
                entry.seconds,
                max(entry.first_at - received_at, 0.0),
                None if culprit is None else culprit.request_id,
                tenant,
                None if culprit is None else culprit.prompt_tokens,
                entry.collecting_s,
            )
            for (cause, culprit, tenant), entry in _largest_first(self._entries.items())
            # A request that finds the engine idle sees a moment in which no step runs.
            if entry.seconds >= (PAUSE_S if cause == "engine_pause" else SHORTEST_DELAY_S)
        )

    def _merge_small_ones(self, least_s: float) -> None:
        """A small entry gives up its request, and if it is then still small, its tenant."""
        by_request = [item for item in self._entries.items() if item[0][1] is not None]
        for place, ((cause, culprit, tenant), entry) in enumerate(_largest_first(by_request)):
            if place >= MAX_NAMED or entry.seconds < least_s:
                self._move((cause, culprit, tenant), (cause, None, tenant))
        by_tenant = [item for item in self._entries.items() if not item[0][1] and item[0][2]]
        for place, (key, entry) in enumerate(_largest_first(by_tenant)):
            if place >= MAX_NAMED or entry.seconds < least_s:
                self._move(key, (key[0], None, None))

    def _move(self, source: _Key, target: _Key) -> None:
        entry = self._entries.pop(source)
        if (merged := self._entries.setdefault(target, entry)) is not entry:
            merged.seconds += entry.seconds
            merged.first_at = min(merged.first_at, entry.first_at)


def _largest_first(items: Iterable[tuple[_Key, _Entry]]) -> list[tuple[_Key, _Entry]]:
    return sorted(items, key=lambda item: -item[1].seconds)
