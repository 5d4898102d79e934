"""One request at the gate: what was known when it came, and what has become of it."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import msgspec

from inferpulse.schema.codes import Operation
from inferpulse.server.admission.request_policy import RequestPolicy

Refusal = Literal["draining", "unavailable", "overloaded", "kv_pressure"]


class Prompt(NamedTuple):
    tokens: int | None = None
    cached: int | None = None
    # With those that were cached.
    computed: int | None = None


class Progress(Protocol):
    """How far a request has come. Called under the lock."""

    def prompt(self) -> Prompt: ...

    def scheduled_at(self) -> float | None: ...

    def first_token_at(self) -> float | None: ...

    def outputs(self) -> int:
        """Tokens, or else chunks."""

    def is_done(self) -> bool:
        """The engine has no more to do for it, though its answer may still be on its way."""


class NoProgress(Progress):
    def prompt(self) -> Prompt:
        return Prompt()

    def scheduled_at(self) -> float | None:
        return None

    def first_token_at(self) -> float | None:
        return None

    def outputs(self) -> int:
        return 0

    def is_done(self) -> bool:
        return False


class RequestDescription(msgspec.Struct, gc=False):
    """What is known of a request when it asks to be admitted."""

    received_at: float
    operation: Operation
    policy: RequestPolicy = RequestPolicy()
    # From its body, which is read first only when some limit is set.
    stream: bool | None = None
    body_bytes: int = 0
    choices: int = 1
    max_tokens: int | None = None
    progress: Progress = NoProgress()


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
    retry_after_s: float | None = None

    # Estimates, until the request shows better. The output is of one choice.
    prompt_tokens: float = 1.0
    uncached_tokens: float = 1.0
    output_tokens: float = 1.0
    # Whether that rests on its own tenant's answers. Otherwise it is a guess.
    is_output_learnt: bool = False
    # The number of its share within `REST`, or else its tenant's.
    inner_share: int = 0
    # The weighted tokens that it has been charged.
    charged: float = 0.0

    @property
    def band(self) -> int:
        return self.request.policy.level[0]

    def take_size(self, prompt: Prompt) -> None:
        """Once it has left the queue, which has added up its estimates."""
        tokens, share = max(prompt.tokens or 1, 1), self.uncached_tokens / self.prompt_tokens
        if tokens != self.prompt_tokens:
            self.prompt_tokens, self.uncached_tokens = tokens, max(tokens * share, 1)
        if prompt.cached is not None:
            self.uncached_tokens = max(tokens - prompt.cached, 1)
