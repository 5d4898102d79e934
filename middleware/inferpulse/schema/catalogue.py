"""Every kind by name, and the checks on what users emit or filter by."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from inferpulse.schema.codes import OUTCOMES
from inferpulse.schema.kinds import (
    diagnostic,
    event_system,
    generation,
    kv_cache,
    node,
    prefill,
    request,
    resource,
    training,
)
from inferpulse.schema.payload import Kind, Payload

_FAMILY_MODULES = (
    request,
    prefill,
    generation,
    kv_cache,
    resource,
    diagnostic,
    node,
    event_system,
    training,
)
KINDS: dict[str, Kind] = {
    member.kind.name: member.kind
    for module in _FAMILY_MODULES
    for member in vars(module).values()
    if isinstance(member, type) and issubclass(member, Payload) and "kind" in vars(member)
}
FAMILIES = (*dict.fromkeys(kind.family for kind in KINDS.values()), "custom")
OUTCOME_KINDS = {f"request_{outcome}": outcome for outcome in OUTCOMES}

CUSTOM_NAME = re.compile(r"custom\.[A-Za-z0-9_.-]{1,64}")
MAX_EMITTED_BYTES = 16 * 1024
# Every reader of the event must be able to decode it, however deep its own stack is.
MAX_EMITTED_DEPTH = 64


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest match, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def find_kind(name: str) -> Kind:
    if name in KINDS:
        return KINDS[name]
    if CUSTOM_NAME.fullmatch(name):
        return Kind(name, "custom", "state", ("hook",))
    raise ValueError(
        f"Unknown event kind {name[:80]!r}: use a catalogue name, or 'custom.' and up to 64 "
        f"letters, digits, dots, dashes or underscores.{suggest(name[:80], KINDS)}"
    )


def check_emitted(name: str, data: Mapping[str, Any]) -> tuple[Kind, dict[str, Any]]:
    """Validate a user's event, and copy its data so that later changes cannot reach it."""
    kind = find_kind(name)
    # The totals need each request_received to be matched by exactly one outcome.
    if name in OUTCOME_KINDS or name == "request_received" or name.startswith("node_"):
        raise ValueError(f"{name} cannot be emitted: inferpulse derives it from what it sees.")
    try:
        encoded = msgspec.json.encode(data, enc_hook=plain_number)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"The data of {name} is not JSON: {error}") from None
    if len(encoded) > MAX_EMITTED_BYTES:
        raise ValueError(
            f"The data of {name} is {len(encoded)} bytes; the limit is {MAX_EMITTED_BYTES}."
        )
    if kind.payload is None:
        return kind, _check_depth(name, msgspec.json.decode(encoded))
    try:
        return kind, msgspec.structs.asdict(msgspec.json.decode(encoded, type=kind.payload))
    except msgspec.ValidationError as error:
        fields = ", ".join(kind.payload.__struct_fields__) or "none"
        raise ValueError(f"Bad data for {name}: {error}. Its fields: {fields}.") from None


def _check_depth(name: str, data: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [data]
    for _ in range(MAX_EMITTED_DEPTH):
        groups = (one.values() if isinstance(one, dict) else one for one in level)
        if not (level := [one for group in groups for one in group if type(one) in (dict, list)]):
            return data
    raise ValueError(f"The data of {name} is nested more than {MAX_EMITTED_DEPTH} levels deep.")


def plain_number(value: Any) -> Any:
    """Engines count in NumPy and torch scalars."""
    if getattr(value, "shape", None) == ():
        return value.item()
    raise TypeError(f"{type(value).__name__} cannot be encoded")
