"""Reports on the engine core's prefix cache, among the step log's reports."""

from collections.abc import Callable
from typing import Any

from inferpulse.engines.patching import Patcher
from inferpulse.engines.prefixes import PrefixRecorder
from inferpulse.schema.cache import CacheKind, CacheReport, CacheShape


def reuse_unit(scheduler: Any) -> int:
    """The tokens that a cache hit is a multiple of. A hybrid cache has several block sizes."""
    coordinator = getattr(scheduler.kv_cache_manager, "coordinator", None)
    return int(getattr(coordinator, "_cache_hit_alignment_tokens", scheduler.block_size))


class CacheHooks:
    def __init__(
        self, scheduler: Any, patcher: Patcher, report: Callable[[CacheReport], object]
    ) -> None:
        # Since they were last reported.
        self.evicted_blocks = 0
        self._pool = pool = scheduler.kv_cache_manager.block_pool
        self._block_size = block = reuse_unit(scheduler)
        margin = block if scheduler.num_spec_tokens else 0
        shape = CacheShape(pool.num_gpu_blocks * block, block, _kind(scheduler), margin)
        self._recorder = PrefixRecorder(shape, report, "i")
        self._running: dict[str, Any] = {}
        patcher.wrap(pool, "_maybe_evict_cached_block", after=self._on_eviction)

    def on_schedule(self, finished: set[str], started: list[tuple[Any, int]], now: float) -> None:
        """`started` has each new request, with its cached tokens."""
        recorder, block = self._recorder, self._block_size
        for key in finished:
            if (request := self._running.pop(key, None)) is not None:
                self._release(request, now)
        if blocks := self.evicted_blocks:
            self.evicted_blocks = 0
            # A block that holds nothing is taken first, so all that are still free are cached.
            recorder.evicted(now, blocks * block, self._pool.get_num_free_blocks() * block)
        for request, cached in started:
            if request.prompt_embeds is None:
                self._look_up(request, cached, now)

    def on_reset(self, now: float) -> None:
        self._recorder.cleared(now)

    def _look_up(self, request: Any, cached: int, now: float) -> None:
        self._running[request.request_id] = request
        adapter = request.lora_request and request.lora_request.lora_name
        # Earlier releases have only the second.
        limit = getattr(request, "prefix_cache_hit_limit", None)
        self._recorder.looked_up(
            *(request.request_id, now, request.prompt_token_ids, cached),
            (request.cache_salt, adapter),
            limit=0 if getattr(request, "skip_reading_prefix_cache", False) else limit,
            media=[(one.mm_position.offset, one.identifier) for one in request.mm_features or ()],
        )

    def _release(self, request: Any, now: float) -> None:
        # The last token of its output was never an input.
        tokens = min(
            request.num_computed_tokens, request.num_tokens - bool(request.num_output_tokens)
        )
        self._recorder.released(
            request.request_id, now, tokens, lambda start: request.all_token_ids[start:]
        )

    def _on_eviction(self, evicted: bool, *_: Any, **__: Any) -> None:
        self.evicted_blocks += evicted


def _kind(scheduler: Any) -> CacheKind:
    if scheduler.connector is not None:
        return "offload"
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    names = [base.__name__ for manager in managers for base in type(manager).__mro__]
    return "lru" if len(managers) == 1 and "FullAttentionManager" in names else "hybrid_cache"
