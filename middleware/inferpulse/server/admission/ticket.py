"""One request at the gate: what was known when it came, and what has become of it."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import msgspec

from inferpulse.schema.admission import Refused, Rule
from inferpulse.schema.codes import Operation
from inferpulse.server.admission.request_policy import NORMAL, RequestPolicy
from inferpulse.server.wire.prompt_text import PromptText

Refusal = Literal["draining", "unavailable", "overloaded", "kv_pressure"]


class Prompt(NamedTuple):
    tokens: int | None = None
    cached: int | None = None
    # With those that were cached.
    computed: int | None = None


class Progress(Protocol):
    """How far a request has come. Called under the lock. Each default is for one that is new."""

    def is_accepted(self) -> bool | None:
        """True once the app has taken it, and false if the app has turned its caller away."""
        return None

    def queued_at(self) -> float | None:
        """When the app handed it to the engine."""
        return None

    def sequences_left(self) -> int | None:
        """Of those that the engine was given. `None` until it has been given any."""
        return None

    def prompt(self) -> Prompt:
        return Prompt()

    def scheduled_at(self) -> float | None:
        return None

    def first_token_at(self) -> float | None:
        return None

    def outputs(self) -> int:
        """Tokens, or else chunks."""
        return 0

    def is_done(self) -> bool:
        """The engine has no more to do for it, though its answer may still be on its way."""
        return False


class NoProgress(Progress):
    pass


class RequestDescription(msgspec.Struct, gc=False):
    """What a request says of itself when it asks to be admitted."""

    received_at: float
    operation: Operation
    policy: RequestPolicy = RequestPolicy()
    # From its body, which is read first only when some limit is set.
    stream: bool | None = None
    text: PromptText = PromptText()
    # Of all its prompts together.
    choices: int = 1
    max_tokens: int | None = None
    progress: Progress = NoProgress()
    # A hash of its API key, or of having none. `None` for a key that the operator has listed.
    credential: int | None = None
    # Another node has computed its prompt.
    is_prefilled: bool = False


class Ticket(msgspec.Struct, eq=False):
    """Only `admission/` changes it."""

    request: RequestDescription
    # Called when a ticket that waits is admitted or refused. It must not block.
    wake: Callable[[], object]
    state: Literal["waiting", "admitted", "left"] | Refusal
    # When it came, and once it is admitted, when that was.
    since: float
    # The requests that were running or waiting before it when it began to wait.
    ahead: int = 0
    predicted_ttft_s: float | None = None
    held_by: Rule | None = None
    refused: Refused | None = None

    # Its place in the queue: its policy's level, unless it is a stranger.
    level: tuple[int, int] = (NORMAL, 0)
    # The number of its share within `REST`, or else its tenant's.
    inner_share: int = 0
    # The weighted tokens that it was expected to take when it was queued, and has been charged.
    cost: float = 0.0
    charged: float = 0.0

    # Estimates, until the request shows better.
    sequences: int = 1
    prompt_tokens: float = 1.0
    # The least that its prompt may turn out to be, as a share of that.
    least_share: float = 1.0
    # The shares of its prompt that earlier prompts show to be cached, that is expected to be after
    # what has been learnt of such forecasts, and that running requests hold.
    matched: float = 0.0
    cached: float = 0.0
    held: float = 0.0
    # Of one choice, and whether that rests on like requests. Otherwise it is a guess.
    output_tokens: float = 1.0
    is_output_learnt: bool = False
    # The engine or the answer has given its prompt's size.
    is_counted: bool = False

    @property
    def band(self) -> int:
        return self.request.policy.level[0]

    @property
    def is_behind_all(self) -> bool:
        return self.level != self.request.policy.level

    @property
    def uncached_tokens(self) -> float:
        return max(self.prompt_tokens * (1 - self.cached), 1)

    @property
    def all_output_tokens(self) -> float:
        """Of all its sequences."""
        return self.sequences * self.output_tokens

    @property
    def kv_tokens(self) -> float:
        """What its prompt takes of the KV room. An idle prefix is cached, but counts as free."""
        return self.prompt_tokens * (1 - self.held)

    def take_size(self, prompt: Prompt) -> None:
        if prompt.tokens:
            self.prompt_tokens, self.is_counted = prompt.tokens, True
            if prompt.cached is not None:
                self.cached = min(prompt.cached / prompt.tokens, 1)
