"""Whether a count of cached tokens is a hit, a miss or in between."""

from inferpulse.schema.kinds import kv_cache, prefill
from inferpulse.schema.kinds.prefill import CacheUse

RESTORE = (
    prefill.PromptCacheRestoreMiss,
    prefill.PromptCacheRestorePartial,
    prefill.PromptCacheRestoreHit,
)
LOOKUP = (kv_cache.CacheLookupMiss, kv_cache.CacheLookupPartial, kv_cache.CacheLookupHit)


def classify(
    kinds: tuple[type[CacheUse], ...],
    index: int | None,
    prompt_tokens: int | None,
    cached_tokens: int,
    block_size: int | None,
) -> CacheUse:
    miss, partial, hit = kinds
    if cached_tokens == 0:
        return miss(index, prompt_tokens, 0)
    # The last token is always computed, and only whole blocks are reused.
    block = block_size or 1
    whole = prompt_tokens is not None and cached_tokens >= (prompt_tokens - 1) // block * block
    return (hit if whole else partial)(index, prompt_tokens, cached_tokens)
