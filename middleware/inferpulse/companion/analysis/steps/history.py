"""The latest steps of one engine, every one of them, in bounded memory."""

from collections import deque

import msgspec

from inferpulse.schema.engine import Blocked, TokenKind

MAX_STEPS = 16384
MAX_CHANGES = 32768


class LoggedChange(msgspec.Struct, gc=False):
    request_id: str | None
    tenant: str | None
    # 0 if it left the batch.
    new_tokens: int
    context: int
    kind: TokenKind


class LoggedStep(msgspec.Struct, gc=False):
    start: float
    end: float
    expected_s: float | None
    tokens: int
    sequences: int
    decode_context: int
    prefills: int
    blocked: Blocked | None
    # Since the step before. Any other sequence goes on as it was.
    changes: tuple[LoggedChange, ...]


class StepHistory:
    def __init__(self) -> None:
        self.steps: deque[LoggedStep] = deque()
        self._changes = 0

    def add(self, step: LoggedStep) -> None:
        steps = self.steps
        steps.append(step)
        self._changes += len(step.changes)
        while len(steps) > MAX_STEPS or (self._changes > MAX_CHANGES and len(steps) > 1):
            self._changes -= len(steps.popleft().changes)
