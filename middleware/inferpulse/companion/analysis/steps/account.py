"""A request as the step log knows it: its sequences, and what it has used and lost."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

from inferpulse.companion.analysis.requests.costs import Delay
from inferpulse.companion.analysis.requests.prompt_cache import PromptCache
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.steps.tally import Tally
from inferpulse.companion.analysis.steps.usage import TenantUsage
from inferpulse.schema.engine import TokenKind

if TYPE_CHECKING:
    from inferpulse.companion.analysis.steps.rank import Rank


@dataclass(slots=True, eq=False)
class Account:
    # `None` stands for all the requests that nobody tracks.
    request_id: str | None
    tenant: str | None
    # What its use adds to.
    usage: TenantUsage
    # Until its delays are final.
    record: Record | None = None
    prompt_tokens: int | None = None
    sequences: list["EngineSequence"] = field(default_factory=list)

    # Its delays are in `tally` up to this time.
    tallied_until: float = -math.inf
    tally: Tally = field(default_factory=Tally)
    final_delays: tuple[Delay, ...] | None = None
    # A step log has listed it.
    is_logged: bool = False
    rank_number: int = 0
    delayed_others_s: float = 0.0
    # The end of the latest time that it took from others.
    blamed_until: float = -math.inf

    gpu_seconds: float = 0.0
    energy_joules: float = 0.0
    # Of `gpu_seconds`, those that the energy counter has not yet been read for.
    unmetered_s: float = 0.0
    # Some of its steps are missing from the log, or from the energy counter.
    misses_steps: bool = False
    misses_energy: bool = False

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        """`Accounts` saves the tally."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        return None, {**values, "tally": Tally()}


@dataclass(slots=True, eq=False)
class EngineSequence:
    """One sequence, from when it is sent to an engine until that engine drops it."""

    key: Hashable
    account: Account
    rank: "Rank"
    queued_at: float
    # Its place among its request's sequences, and which of that request's prompts it has.
    place: int = 0
    prompt: int = 0
    started_at: float = math.inf
    decoding_at: float = math.inf
    removed_at: float = math.inf

    # Its part in the present step. With no new tokens it has none.
    kind: TokenKind = "decode"
    new_tokens: int = 0
    # For a decoding one, less the step's number: that stays the same from step to step.
    context: int = 0

    # The batch's running totals when it was last given its share of them.
    totals: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    # Its share of the steps since `charged_until`.
    seconds: float = 0.0
    charged_until: float = math.inf

    @property
    def cache(self) -> PromptCache | None:
        return None if self.account.record is None else self.account.record.cache
