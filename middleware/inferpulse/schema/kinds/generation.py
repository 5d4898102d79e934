"""From the first token to the last."""

from inferpulse.schema.codes import FinishReason, Reason, StopCondition
from inferpulse.schema.payload import Payload, kind


@kind("state", "engine", "wire")
class GenerationStarted(Payload):
    """Decoding begins. Never for embeddings."""

    index: int | None = None


@kind("state", "engine", "wire")
class FirstTokenProduced(Payload):
    """The first text, reasoning or tool-call token, once per request.
    `ttft_s` counts from receipt."""

    ttft_s: float | None = None
    index: int | None = None


@kind("progress", "engine", "wire")
class GenerationProgress(Payload):
    """The request's output so far: tokens from an engine, chunks from the wire."""

    output_tokens: int | None = None
    chunks: int | None = None


class GenerationEnded(Payload):
    index: int | None = None
    output_tokens: int | None = None
    chunks: int | None = None
    duration_s: float | None = None
    longest_gap_s: float | None = None


@kind("terminal", "engine", "wire", "tracker")
class GenerationCompleted(GenerationEnded):
    """A sequence ended normally."""

    finish_reason: FinishReason | None = None
    time_per_output_token_s: float | None = None


class GenerationInterrupted(GenerationEnded):
    reason: Reason | None = None


@kind("terminal", "tracker")
class GenerationCancelled(GenerationInterrupted):
    """The request was cancelled while decoding. The counts are partial."""


@kind("terminal", "tracker")
class GenerationTimedOut(GenerationInterrupted):
    """A deadline passed while decoding. The counts are partial."""


@kind("terminal", "tracker")
class GenerationFailed(GenerationInterrupted):
    """The request failed while decoding. The counts are partial."""


@kind("state", "engine", "wire")
class StopConditionReached(Payload):
    """End of sequence, a stop string or token, or a tool call; not the token limit.
    `condition` is null when the source does not say which."""

    index: int | None = None
    condition: StopCondition | None = None
