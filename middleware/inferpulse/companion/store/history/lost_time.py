"""What the requests of a range lost: to which causes, tenants and single requests."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from inferpulse.companion.store.history.database import strings, text_of
from inferpulse.companion.store.history.delays import unpack_delays

MAX_LISTED = 100
# What to select for `LostTime.add`.
DELAY_COLUMNS = [
    *strings("hex(delays)", "id"),
    *strings(text_of("tenant"), text_of("advice"), optional=True),
]


class _Sums:
    def __init__(self) -> None:
        self._microseconds: Counter[Any] = Counter()
        self._requests: Counter[Any] = Counter()

    def add(self, of_one_request: list[tuple[Any, int]]) -> None:
        for key, lost in of_one_request:
            self._microseconds[key] += lost
        self._requests.update({key for key, _ in of_one_request})

    def largest(self, weight: float) -> Iterator[tuple[Any, dict[str, Any]]]:
        for key, lost in self._microseconds.most_common(MAX_LISTED):
            requests = round(self._requests[key] * weight)
            yield key, {"seconds": lost * weight / 1e6, "requests": requests}


class LostTime:
    def __init__(self) -> None:
        # The requests that have a delay, and those of them that were added.
        self.delayed = self._added = 0
        self._causes, self._tenants, self._culprits = _Sums(), _Sums(), _Sums()
        self._advice: dict[str, str] = {}

    def add(self, packed: str, request_id: str, tenant: str | None, advice: str | None) -> None:
        delays = list(unpack_delays(packed, request_id, tenant))
        self._added += 1
        self._causes.add([(cause, lost) for cause, lost, *_ in delays])
        self._tenants.add([(name, lost) for _, lost, _, _, name in delays if name is not None])
        self._culprits.add([((one, name), lost) for _, lost, _, one, name in delays if one])
        if advice is not None and delays:  # it is for the largest, which comes first
            self._advice.setdefault(delays[0][0], advice)

    def by_cause_and_tenant(self) -> dict[str, Any]:
        """Scaled up, if only a sample was added."""
        weight = self.delayed / max(self._added, 1)
        return {
            "causes": [
                {"cause": cause, **lost, "advice": self._advice.get(cause)}
                for cause, lost in self._causes.largest(weight)
            ],
            "tenants": [{"tenant": name, **lost} for name, lost in self._tenants.largest(weight)],
        }

    def culprits(self) -> list[dict[str, Any]]:
        found = self._culprits.largest(1)
        return [{"request_id": one, "tenant": tenant, **lost} for (one, tenant), lost in found]
