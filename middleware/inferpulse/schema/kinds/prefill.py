"""From the request's text to a computed prompt."""

from inferpulse.schema.codes import Reason
from inferpulse.schema.payload import Payload, kind


@kind("state", "engine")
class PromptProcessingStarted(Payload):
    """Templating and tokenizing begin."""


@kind("terminal", "engine", "tracker")
class TokenizationCompleted(Payload):
    """The prompts are tokenized. `prompt_tokens` is their sum."""

    prompt_tokens: int | None = None
    duration_s: float | None = None


@kind("terminal", "engine", "tracker")
class TokenizationFailed(Payload):
    """Templating or tokenizing raised, or the request ended first (then `reason` is set).
    A prompt that is too long gives `context_exhausted` instead."""

    error_type: str | None = None
    reason: Reason | None = None
    duration_s: float | None = None


@kind("state", "engine")
class PrefillStarted(Payload):
    """The first chunk of the prompt is scheduled."""

    index: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None


class PrefillPosition(Payload):
    index: int | None = None
    prompt_tokens: int | None = None
    computed_tokens: int | None = None


@kind("progress", "engine")
class PrefillProgress(PrefillPosition):
    """How much of the prompt is computed, cached tokens included."""


@kind("terminal", "engine", "wire", "tracker")
class PrefillCompleted(Payload):
    """The prompt is computed. Comes before the first token's event."""

    index: int | None = None
    prompt_tokens: int | None = None
    duration_s: float | None = None


class PrefillInterrupted(PrefillPosition):
    duration_s: float | None = None
    reason: Reason | None = None


@kind("terminal", "tracker")
class PrefillCancelled(PrefillInterrupted):
    """The request was cancelled or timed out during prefill."""


@kind("terminal", "tracker")
class PrefillFailed(PrefillInterrupted):
    """The request failed during prefill."""


class Media(Payload):
    index: int | None = None
    items: int | None = None


@kind("state", "engine")
class MediaPrefillStarted(Media):
    """Encoder inputs, such as images or audio, are scheduled."""


@kind("terminal", "engine", "tracker")
class MediaPrefillCompleted(Media):
    """The step that encoded them returned. `duration_s` covers that whole step."""

    duration_s: float | None = None


@kind("terminal", "engine", "tracker")
class MediaPrefillFailed(Media):
    """Media could not be fetched, decoded or encoded, or the request ended first."""

    error_type: str | None = None
    reason: Reason | None = None


class CacheUse(Payload):
    index: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None


@kind("state", "engine", "wire")
class PromptCacheRestoreHit(CacheUse):
    """Everything reusable in the prompt was reused, counting all cache tiers."""


@kind("state", "engine", "wire")
class PromptCacheRestoreMiss(CacheUse):
    """Nothing in the prompt was reused."""


@kind("state", "engine", "wire")
class PromptCacheRestorePartial(CacheUse):
    """Part of the prompt was reused."""


@kind("state", "engine")
class PromptCacheRestoreError(Payload):
    """A restore failed. `recomputed` says whether the engine computes those tokens instead."""

    index: int | None = None
    recomputed: bool | None = None
