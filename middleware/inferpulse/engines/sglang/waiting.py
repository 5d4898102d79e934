"""Why SGLang's scheduler left requests waiting, from the answers that its admission pass got."""

from collections.abc import Sized
from typing import Any

from inferpulse.engines.patching import Patcher

_MANAGERS = "sglang.srt.managers"


class WaitWatcher:
    """It wraps classes, since SGLang replaces these parts. A process has one scheduler."""

    def __init__(self, scheduler: Any, patcher: Patcher) -> None:
        self._scheduler = scheduler
        # What stopped the latest pass, if slots or the cache did, and whether that pass is new.
        self._stop: str | None = None
        self._has_passed = self._was_refused = False
        find, wrap = patcher.find, patcher.wrap
        wrap(scheduler, "get_num_allocatable_reqs", after=self._on_slots)
        delayer = find(f"{_MANAGERS}.min_free_slots_delayer", "MinFreeSlotsDelayer")
        wrap(delayer, "should_delay", after=self._on_delay)
        adder = find(f"{_MANAGERS}.scheduler_components.prefill_admission", "PrefillAdder")
        wrap(adder, "batch_is_full_after_rejection", after=self._on_no_room)
        queue = find("sglang.srt.disaggregation.decode", "DecodePreallocQueue")
        wrap(queue, "move_preallocated", before=self._on_preallocation)
        wrap(queue, "_prealloc_reservation_fits", after=self._on_reservation)

    def why_blocked(self, batch: Any) -> str | None:
        """At a step's launch. `None` if the scheduler's queues show no wait."""
        scheduler = self._scheduler
        if (queue := scheduler.disagg_decode_prealloc_queue) is not None:
            # On a decode node, a request in the waiting queue has its cache and lacks only a slot.
            has_no_row = queue.queue and scheduler.req_to_token_pool.available_size() <= 0
            if scheduler.waiting_queue or has_no_row:
                return "batch_full"
            return "kv_full" if self._was_refused or queue.retracted_queue else None
        has_passed, self._has_passed = self._has_passed, False
        if not scheduler.waiting_queue:
            return None
        # Once a pass has marked the batch as full, no other is made until a request leaves it.
        if self._stop and (has_passed or scheduler.running_batch.batch_is_full):
            return self._stop
        return "token_budget" if batch.forward_mode.is_extend() else "other"

    def _on_slots(self, free: int, *_: Any, admitted_reqs: Sized = (), **__: Any) -> None:
        self._has_passed = True
        self._stop = "batch_full" if len(admitted_reqs) >= free else None

    def _on_delay(self, delays: bool, *_: Any, **__: Any) -> None:
        if delays:
            self._stop = "batch_full"

    def _on_no_room(self, *_: Any, **__: Any) -> None:
        self._stop = "kv_full"

    def _on_preallocation(self, *_: Any, **__: Any) -> None:
        self._was_refused = False

    def _on_reservation(self, has_room: bool, *_: Any, **__: Any) -> None:
        self._was_refused = not has_room
