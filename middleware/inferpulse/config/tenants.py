"""Parses `tenant_from` and `tenants`."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from inferpulse.config.base import ConfigError
from inferpulse.parsing import values
from inferpulse.schema.catalogue import suggest
from inferpulse.schema.tenants import EVERYBODY_ELSE, MAX_TENANTS, PRIORITIES, Tenant
from inferpulse.schema.text import MAX_TEXT_LENGTH, clean_text

TenantFunction = Callable[[Any], object]

_TOKEN = r"[\w!#$%&'*+.^`|~-]+"
_NAME_PATTERNS = {"header": _TOKEN, "baggage": _TOKEN, "body": r"[^.\s]+(\.[^.\s]+)?"}
_HOLD_CREDENTIALS = ("authorization", "proxy-authorization", "x-api-key", "api-key", "cookie")


def parse_tenant_from(value: object) -> str | TenantFunction | None:
    """Text is returned as `api_key` or `source:name`."""
    if values.is_none(value):
        return None
    if callable(value):
        return value
    source, _, name = (part.strip() for part in str(value).partition(":"))
    source = source.lower().replace("-", "_")
    if source == "api_key" and not name:
        return source
    if source not in _NAME_PATTERNS or not re.fullmatch(_NAME_PATTERNS[source], name, re.ASCII):
        raise ValueError("header:NAME, body:FIELD, body:OBJECT.FIELD, baggage:KEY or api_key")
    if source == "header" and (name := name.lower()) in _HOLD_CREDENTIALS:
        raise ValueError("api_key: that header holds a secret, and a tenant's name is shown")
    return f"{source}:{name}"


class TenantsError(ValueError):
    def __init__(self, problem: str, *path: object) -> None:
        """`path` is the entry and the field that it is about, as they were written."""
        super().__init__(problem)
        self.path = path


def parse_tenants(value: object) -> dict[str, Tenant]:
    if values.is_none(value):
        return {}
    try:
        return check_tenants(_decode(value) if isinstance(value, str) else value)
    except TenantsError as error:
        raise ConfigError(f"Bad value for tenants (INFERPULSE_TENANTS): {error}") from None


def check_tenants(value: object) -> dict[str, Tenant]:
    if not isinstance(value, Mapping):
        raise _error('expected an object by name, such as {"chat": {"priority": "high"}}')
    if len(value) > MAX_TENANTS:
        raise _error(f"it has {len(value)} entries, and the limit is {MAX_TENANTS}")
    tenants: dict[str, Tenant] = {}
    owners: dict[str, str] = {}
    for given, entry in value.items():
        if (name := _parse_name(given)) in tenants:
            raise _error(f"{name!r:.80} is given twice", given)
        tenant = tenants[name] = _parse_entry(name, given, entry)
        if tenant.key_sha256 and name == EVERYBODY_ELSE:
            raise _error(
                f"the entry {name!r} has a key_sha256, which needs an entry with a name", given
            )
        for digest in tenant.key_sha256:
            if (owner := owners.setdefault(digest, name)) != name:
                raise _error(f"the entries {owner!r} and {name!r} have the same key_sha256", given)
    return tenants


def _error(problem: str, *path: object) -> TenantsError:
    return TenantsError(f"{problem}.", *path)


def _decode(text: str) -> object:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise _error(f"it is not JSON ({error}), {_place(error)}") from None
    except RecursionError:
        raise _error("it is nested too deeply") from None


def _place(error: json.JSONDecodeError) -> str:
    """By the entry's name. The text itself is not shown, since it may hold a key."""
    names = re.findall(r'"([^"]{1,128})"\s*:\s*\{', error.doc[: error.pos + 1])
    return f"in or after the entry {names[-1]!r}" if names else "in its first entry"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise _error(f"{name!r:.80} is given twice")
        found[name] = value
    return found


def _parse_name(value: object) -> str:
    name = str(value).strip()
    if clean_text(name) != name:
        raise _error(
            f"the name {name!r:.80} must be 1 to {MAX_TEXT_LENGTH} printable characters", value
        )
    return name


def _parse_entry(name: str, key: object, entry: object) -> Tenant:
    if isinstance(entry, Tenant):
        entry = dataclasses.asdict(entry)
    if not isinstance(entry, Mapping | None):
        raise _error(f'the entry {name!r} must be an object, such as {{"priority": "high"}}', key)
    parsed: dict[str, Any] = {}
    for given, value in (entry or {}).items():
        if (field := str(given).strip().lower().replace("-", "_")) not in _FIELDS:
            known = f"it may have {', '.join(_FIELDS)}"
            problem = _error(f"the entry {name!r} has the unknown field {given!r:.80}; {known}")
            raise TenantsError(f"{problem}{suggest(field[:80], _FIELDS)}", key, given)
        try:
            if not values.is_none(value):
                parsed[field] = _FIELDS[field](value)
        except ValueError as error:
            shown = "" if field == "key_sha256" else f" {value!r:.80}"
            raise _error(
                f"the entry {name!r} has a bad {field}{shown}; expected {error}", key, given
            ) from None
    return Tenant(**parsed)


def _parse_weight(value: object) -> float:
    try:
        weight = float(str(value))
    except ValueError:
        weight = math.nan
    if not 1e-6 <= weight <= 1e6:
        raise ValueError("a number above zero, from a millionth to a million")
    return weight


def _parse_digests(value: object) -> tuple[str, ...]:
    # `sha256sum` prints a `-` after the digest.
    items = [str(item).lower() for item in values.split_list(value) if item != "-"]
    digests = tuple(item.removeprefix("sha256:") for item in items)
    if not all(re.fullmatch(r"[0-9a-f]{64}", digest) for digest in digests):
        raise ValueError("64 hex digits, as from `printf %s KEY | sha256sum`, or a list of those")
    return digests


_FIELDS: dict[str, Callable[[object], object]] = {
    "priority": values.one_of(*PRIORITIES),
    "weight": _parse_weight,
    "max_concurrent": values.whole_number(1),
    "first_token_target": values.parse_positive_duration,
    "token_time_target": values.parse_positive_duration,
    "key_sha256": _parse_digests,
}
