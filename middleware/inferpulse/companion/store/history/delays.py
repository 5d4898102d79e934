"""A request's delays as a few bytes, and back. Under load they would be most of its row."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from inferpulse.companion.analysis.requests.costs import NOTABLE_DELAY_S

# A cause is stored as its place here, so the order is part of the format.
CAUSES = (
    *("other_prefill", "batch_full", "kv_full", "admission", "preempted", "engine_pause"),
    *("server_busy", "gpu_throttled", "slow_client", "unexplained"),
)
# These many of the largest are kept as they are: always, and if they are notable.
MIN_KEPT, MAX_KEPT = 2, 8
# An id ends with its process's instance, which a culprit usually shares with its victim.
_OWN_PART = 12
_FIELDS = 5

Delay = Mapping[str, Any]
# The cause, length, start, culprit and tenant.
Unpacked = tuple[str, int, int, str | None, str | None]


def pack_delays(delays: Sequence[Delay], request_id: str, tenant: str | None) -> bytes | None:
    if not delays:
        return None
    tenants, values = [None, tenant], list[Any]()
    for one in _shortened(delays):
        culprit, name = one["request_id"], one["tenant"]
        if culprit is not None and culprit[_OWN_PART:] == request_id[_OWN_PART:]:
            culprit = bytes.fromhex(culprit[:_OWN_PART])
        times = round(one["seconds"] * 1e6), round(one["start_s"] * 1e6)
        values += CAUSES.index(one["cause"]), *times, culprit
        values.append(tenants.index(name) if name in tenants else name)
        tenants.append(name)
    return msgspec.msgpack.encode(values)


def unpack_delays(in_hex: str, request_id: str, tenant: str | None) -> Iterator[Unpacked]:
    """Raises `msgspec.DecodeError`."""
    try:
        values = msgspec.msgpack.decode(bytes.fromhex(in_hex)) if in_hex else []
        tenants = [None, tenant]
        for at in range(0, len(values), _FIELDS):
            cause, lost, start, culprit, name = values[at : at + _FIELDS]
            if isinstance(culprit, bytes):
                culprit = culprit.hex() + request_id[_OWN_PART:]
            tenants.append(tenants[name] if isinstance(name, int) else name)
            yield msgspec.convert((CAUSES[cause], lost, start, culprit, tenants[-1]), Unpacked)
    except (TypeError, ValueError, LookupError) as error:
        raise msgspec.DecodeError(f"a row's delays cannot be read ({error})") from None


def _shortened(delays: Sequence[Delay]) -> Sequence[Delay]:
    """The others become one for each cause, so each cause's total stays. Largest first."""
    notable = sum(one["seconds"] >= NOTABLE_DELAY_S for one in delays[:MAX_KEPT])
    if len(delays) <= (count := max(notable, MIN_KEPT)) + 1:
        return delays
    by_cause = defaultdict(list)
    for one in delays[count:]:
        by_cause[one["cause"]].append(one)
    merged = [*delays[:count], *map(_sum_of, by_cause.values())]
    return sorted(merged, key=lambda one: -one["seconds"])


def _sum_of(delays: list[Delay]) -> Delay:
    def shared(name: str) -> str | None:
        values = {one[name] for one in delays}
        return values.pop() if len(values) == 1 else None

    return {
        "cause": delays[0]["cause"],
        "seconds": sum(one["seconds"] for one in delays),
        "start_s": min(one["start_s"] for one in delays),
        "request_id": shared("request_id"),
        "tenant": shared("tenant"),
    }
