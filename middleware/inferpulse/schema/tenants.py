"""What the operator has set for a tenant."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
MAX_TENANTS = 256
# The entry for every tenant that has none of its own.
EVERYBODY_ELSE = "*"


@dataclass(frozen=True)
class Tenant:
    priority: Priority = "normal"
    weight: float = 1.0
    max_concurrent: int | None = None
    first_token_target: float | None = None
    token_time_target: float | None = None
    # Of the API keys that go by this tenant's name, in hex.
    key_sha256: tuple[str, ...] = ()


class Targets(NamedTuple):
    first_token_s: float | None = None
    # For the mean time between its tokens.
    token_time_s: float | None = None


NO_TARGETS = Targets()
