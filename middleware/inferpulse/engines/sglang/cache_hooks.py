"""Reports on a scheduler's radix cache, among the step log's reports."""

from collections.abc import Callable
from typing import Any

from inferpulse.engines.patching import Patcher
from inferpulse.engines.prefixes import PrefixRecorder
from inferpulse.schema.cache import CacheKind, CacheReport, CacheShape

_EVICTING = ("evict", "evict_for_alloc", "evict_pool_shortfalls")
_SECOND_TIERS = (
    *("enable_hierarchical_cache", "enable_lmcache", "enable_flexkv"),
    *("enable_unified_cache_external_linker", "radix_cache_backend"),
)


class CacheHooks:
    def __init__(
        self, scheduler: Any, patcher: Patcher, report: Callable[[CacheReport], object]
    ) -> None:
        # Since they were last reported.
        self.evicted_tokens = 0
        self._evictions_open = 0
        self._cache = scheduler.tree_cache
        page, kind = scheduler.page_size, _kind(scheduler)
        margin = 0 if scheduler.spec_algorithm.is_none() else page
        shape = CacheShape(scheduler.max_total_num_tokens, page, kind, margin)
        self._recorder, self._is_lru = PrefixRecorder(shape, report), kind == "lru"
        for name in _EVICTING:
            patcher.wrap(
                self._cache, name, before=self._before_eviction, after=self._after_eviction
            )

    def report_evictions(self, now: float) -> None:
        tokens, self.evicted_tokens = self.evicted_tokens, 0
        self._recorder.evicted(now, tokens, self._cache.evictable_size() if self._is_lru else None)

    def on_start(self, key: int, request: Any, cached: int, now: float) -> None:
        """An image's placeholder tokens are made from its hash, and `extra_key` has the adapter."""
        if request.input_embeds is None:
            is_scored = request.return_logprob and request.logprob_start_len >= 0
            self._recorder.looked_up(
                *(key, now, request.origin_input_ids, cached),
                (request.cache_salt, request.extra_key),
                limit=request.logprob_start_len if is_scored else None,
            )

    def on_release(self, key: int, request: Any, prefilled: int, now: float) -> None:
        prompt, output = request.origin_input_ids, request.output_ids
        # The last token of its output was never an input.
        tokens = len(prompt) + len(output) - 1 if output else prefilled
        self._recorder.released(key, now, tokens, lambda start: [*prompt[start:], *output])

    def on_reset(self, now: float) -> None:
        self._recorder.cleared(now)

    def _before_eviction(self, *_: Any, **__: Any) -> None:
        self._evictions_open += 1

    def _after_eviction(self, result: Any, *_: Any, **__: Any) -> None:
        """These methods call one another, so only the outermost counts."""
        self._evictions_open -= 1
        if not self._evictions_open:
            self.evicted_tokens += getattr(result, "num_tokens_evicted", 0)


def _kind(scheduler: Any) -> CacheKind:
    from sglang.srt.runtime_context import get_memory

    if any(getattr(get_memory(), flag, None) for flag in _SECOND_TIERS):
        return "offload"
    if scheduler.is_hybrid_swa or scheduler.is_hybrid_ssm:
        return "hybrid_cache"
    return "lru" if get_memory().radix_eviction_policy.lower() == "lru" else "other_policy"
