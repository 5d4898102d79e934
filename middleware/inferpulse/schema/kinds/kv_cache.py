"""The KV cache, the context window, and KV state that moves between nodes."""

from typing import Literal

from inferpulse.schema.kinds.prefill import CacheUse
from inferpulse.schema.kinds.resource import Failure
from inferpulse.schema.payload import Payload, kind


@kind("state", "engine")
class KvCacheInitializationStarted(Payload):
    """Cache sizing and allocation begin."""


@kind("state", "engine")
class KvCacheInitializationCompleted(Payload):
    """The cache is ready. `duration_s` includes profiling and warm-up."""

    blocks: int | None = None
    block_size_tokens: int | None = None
    capacity_tokens: int | None = None
    duration_s: float | None = None


@kind("state", "engine")
class KvCacheInitializationFailed(Failure):
    """The cache could not be sized or allocated."""


@kind("state", "engine")
class CacheLookupHit(CacheUse):
    """The local prefix cache held every full block of the prompt."""


@kind("state", "engine")
class CacheLookupMiss(CacheUse):
    """The local prefix cache held none of the prompt."""


@kind("state", "engine")
class CacheLookupPartial(CacheUse):
    """The local prefix cache held some of the prompt."""


@kind("state", "engine")
class CacheLookupError(Payload):
    """An external cache's lookup raised."""

    index: int | None = None
    error_type: str | None = None


class SequenceTokens(Payload):
    index: int | None = None
    tokens: int | None = None


@kind("state", "engine")
class PrefixRestored(SequenceTokens):
    """Cached tokens were put to use. `external_tokens` of them came from another tier."""

    external_tokens: int | None = None


@kind("state", "hook")
class CheckpointRestored(SequenceTokens):
    """Inference state was resumed from a snapshot."""


@kind("state", "engine")
class CacheRecordCompleted(SequenceTokens):
    """Prompt tokens were written to the prefix cache."""


@kind("state", "hook")
class CacheRecordFailed(SequenceTokens):
    """A cache write was declined or failed."""

    error_type: str | None = None


@kind("state", "engine")
class CacheTrim(Payload):
    """A running sequence's blocks were taken back: it was preempted."""

    index: int | None = None
    kv_usage_ratio: float | None = None


@kind("state", "engine")
class CacheEviction(Payload):
    """Cached blocks were evicted: one event for each `tenant` that had last used them, summed over
    about a second. `evicted_by` is the tenant that has written most to the cache since."""

    blocks: int | None = None
    tokens: int | None = None
    tenant: str | None = None
    evicted_by: str | None = None


@kind("state", "engine")
class CacheReset(Payload):
    """The prefix cache was cleared."""


@kind("state", "engine")
class CachePressureCrossed(Payload):
    """KV use passed 90%, or preemption began."""

    kv_usage_ratio: float | None = None
    trigger: Literal["usage", "preemption"] | None = None


@kind("state", "engine", clears=True)
class CachePressureCleared(Payload):
    """KV use is back under 75%, or the engine has no work."""

    kv_usage_ratio: float | None = None


class ContextUse(SequenceTokens):
    context_tokens: int | None = None


@kind("state", "engine")
class ContextCapacityApproachingLimit(ContextUse):
    """A sequence's prompt and output passed 90% of the context window."""


@kind("terminal", "engine", "wire")
class ContextExhausted(ContextUse):
    """The prompt does not fit the context window, or generation ran into its end."""

    during: Literal["prompt", "generation"] | None = None


@kind("state", "engine")
class RuntimeStateImportCompleted(SequenceTokens):
    """KV state arrived through a connector."""


@kind("state", "engine")
class RuntimeStateImportFailed(SequenceTokens):
    """KV state could not be loaded through a connector."""


@kind("state", "engine")
class RuntimeStateExportCompleted(SequenceTokens):
    """A connector finished sending KV state. May follow the request's outcome."""


@kind("state", "hook")
class RuntimeStateExportFailed(SequenceTokens):
    """A connector could not send KV state. May follow the request's outcome."""

    error_type: str | None = None
