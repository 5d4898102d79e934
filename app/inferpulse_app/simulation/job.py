"""One simulated request: what it asks for, and how far it has come."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from inferpulse.schema.codes import Operation
from inferpulse.server.admission.ticket import Progress, Prompt, Ticket
from inferpulse.server.wire.prompt_text import PromptText

# A prompt, as the mark and the tokens of each block. A mark also stands for all before it.
Blocks = Sequence[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Ask:
    tenant: str | None
    blocks: Blocks
    # Where each choice ends. The gate is told only `max_tokens`.
    output: int
    max_tokens: int | None = None
    # Of all its prompts together. Several prompts divide `blocks`' tokens evenly, and share none.
    choices: int = 1
    prompts: int = 1
    operation: Operation = "chat"
    bytes_per_token: float = 4.0
    credential: int | None = None
    # The app turns its caller away.
    is_rejected: bool = False
    # The app's own time before the engine has it, as for fetching an image.
    preparation_s: float = 0.0
    # The rest is for a recorded request. This is all its time from release to the engine.
    handover_s: float | None = None
    # Its client leaves after this long.
    patience_s: float | None = None
    # So many of its first blocks were cached by requests that are not replayed.
    warm_blocks: int = 0
    # The part of its answer that later prompts repeat.
    answer_blocks: Blocks = ()

    @property
    def prompt_tokens(self) -> int:
        return sum(tokens for _, tokens in self.blocks)

    def marks_and_sizes(self) -> tuple[list[int], list[int]]:
        return [mark for mark, _ in self.blocks], [tokens for _, tokens in self.blocks]

    def text(self) -> PromptText:
        """As the gate would read it from the body."""
        sizes = (max(round(tokens * self.bytes_per_token), 1) for _, tokens in self.blocks)
        ends = list(itertools.accumulate(sizes))
        return PromptText(ends[-1], None, [mark for mark, _ in self.blocks], ends)


@dataclass(eq=False, slots=True)
class Job(Progress):
    ask: Ask
    sent_at: float
    # The engine reports to the server. Otherwise only the response is seen.
    is_hooked: bool = True
    ticket: Ticket | None = None
    # As its client sees it. `None` until it has been answered, and if the client left.
    status: int | None = None
    released_at: float | None = None
    accepted: bool | None = None
    taken_at: float | None = None
    began_at: float | None = None
    first_at: float | None = None
    ended_at: float | None = None
    cached: int | None = None
    computed: int = 0
    count_made: Callable[[], int] = int
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = self.ask.prompt_tokens

    @property
    def made(self) -> int:
        """The outputs of each choice so far."""
        return self.count_made()

    @property
    def ttft_s(self) -> float | None:
        return None if self.first_at is None else self.first_at - self.sent_at

    @property
    def token_time_s(self) -> float | None:
        if self.first_at is None or self.ended_at is None or (made := self.made) < 2:
            return None
        return (self.ended_at - self.first_at) / (made - 1)

    def is_accepted(self) -> bool | None:
        return self.accepted

    def queued_at(self) -> float | None:
        return self.taken_at if self.is_hooked else None

    def sequences_left(self) -> int | None:
        return self.ask.choices if self.accepted and self.is_hooked else None

    def prompt(self) -> Prompt:
        if self.accepted and (self.is_hooked or self.status == 200):
            return Prompt(self.size, self.cached, self.computed)
        return Prompt()

    def scheduled_at(self) -> float | None:
        return self.began_at if self.is_hooked else None

    def first_token_at(self) -> float | None:
        return None if self.ask.operation == "embeddings" else self.first_at

    def outputs(self) -> int:
        return 0 if self.ask.operation == "embeddings" else self.made * self.ask.choices

    def is_done(self) -> bool:
        return self.ended_at is not None
