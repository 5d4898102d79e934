"""One request's lost time, added up by cause and culprit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from inferpulse.companion.analysis.requests.costs import NOTABLE_DELAY_S, Delay
from inferpulse.companion.analysis.steps.losses import Loss
from inferpulse.companion.analysis.steps.model import PAUSE_S
from inferpulse.schema.codes import DelayCause

if TYPE_CHECKING:
    from inferpulse.companion.analysis.steps.account import Account

# A timeline names this many requests, and as many tenants besides.
MAX_NAMED = 64
SHORTEST_DELAY_S = 0.01
# Beside a request that is named, a somewhat smaller one is worth naming too.
SHORTEST_NAMED_S = NOTABLE_DELAY_S / 2
_MAX_ENTRIES = 3 * MAX_NAMED

_Key = tuple[DelayCause, "Account | None", str | None]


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
        entry = self._entry((loss.cause, loss.culprit, loss.tenant), start)
        entry.seconds += end - start
        entry.collecting_s += loss.collecting * (end - start)

    def add_from_engine(
        self, losses: Iterable[Loss], start: float, end: float, own: "Account | None", blames: bool
    ) -> None:
        """Of each loss that is not the request's `own` doing, the part from `start` to `end`.

        Every running request passes over every other one's prompt here. So a run of minor losses
        goes straight to its tenant's entry, where each would end up anyway."""
        run: _Entry | None = None
        tenant = None
        for loss in losses:
            if (culprit := loss.culprit) is own and own is not None:
                continue
            first = loss.start if loss.start > start else start
            last = loss.end if loss.end < end else end
            if blames and culprit is not None:
                culprit.delayed_others_s += last - first
            if not loss.is_minor:
                self.add(loss, first, last)
                run = None  # it may have merged that entry away
                continue
            if run is None or loss.tenant != tenant:
                tenant = loss.tenant
                run = self._entry((loss.cause, None, tenant), first)
            run.seconds += last - first

    def copy(self) -> "Tally":
        twin = Tally()
        twin._entries = {key: replace(entry) for key, entry in self._entries.items()}
        return twin

    def to_delays(self, received_at: float) -> tuple[Delay, ...]:
        """Largest first. It uses the tally up."""
        names_one = any(key[1] and e.seconds >= NOTABLE_DELAY_S for key, e in self._entries.items())
        self._merge_small_ones(SHORTEST_NAMED_S if names_one else NOTABLE_DELAY_S)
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

    def _entry(self, key: _Key, at: float) -> _Entry:
        if (entry := self._entries.get(key)) is None:
            if len(self._entries) >= _MAX_ENTRIES:
                self._merge_small_ones(0)
            entry = self._entries.setdefault(key, _Entry(0.0, at))
        entry.first_at = min(entry.first_at, at)
        return entry

    def _merge_small_ones(self, least_s: float) -> None:
        """A small entry gives up its request, and if it is then still small, its tenant."""
        by_request = [item for item in self._entries.items() if item[0][1] is not None]
        for place, ((cause, culprit, tenant), entry) in enumerate(_largest_first(by_request)):
            if place >= MAX_NAMED or entry.seconds < least_s:
                self._move((cause, culprit, tenant), (cause, None, tenant))
        by_tenant = [item for item in self._entries.items() if not item[0][1] and item[0][2]]
        for place, (key, entry) in enumerate(_largest_first(by_tenant)):
            if place >= MAX_NAMED or (entry.seconds < least_s and key[0] != "cache_evicted"):
                self._move(key, (key[0], None, None))

    def _move(self, source: _Key, target: _Key) -> None:
        entry = self._entries.pop(source)
        if (merged := self._entries.setdefault(target, entry)) is not entry:
            merged.seconds += entry.seconds
            merged.first_at = min(merged.first_at, entry.first_at)


def _largest_first(items: Iterable[tuple[_Key, _Entry]]) -> list[tuple[_Key, _Entry]]:
    return sorted(items, key=lambda item: -item[1].seconds)
