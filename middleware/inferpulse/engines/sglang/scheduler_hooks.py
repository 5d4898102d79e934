"""Hooks on a live scheduler. They send one message for each step, and never wait for a reader."""

from time import monotonic
from typing import Any

import msgspec

from inferpulse.common.internal_errors import InternalErrors
from inferpulse.engines import diagnose
from inferpulse.engines.channel import Hello, Publisher
from inferpulse.engines.patching import Patcher
from inferpulse.engines.sglang import fields
from inferpulse.engines.sglang.cache_hooks import CacheHooks
from inferpulse.engines.sglang.ids import request_digest, run_id
from inferpulse.engines.sglang.step_recorder import StepRecorder
from inferpulse.engines.sglang.waiting import WaitWatcher
from inferpulse.engines.updates import LACK_OF_ROOM, PEER_WAIT_INTERVAL_S, CoreLoad, Update
from inferpulse.schema.cache import CacheReport

SAMPLE_INTERVAL_S = 0.2


def fits(patcher: Patcher, scheduler: Any, retirer: Any) -> bool:
    """Whether the targets that cannot be done without are there. It takes the classes too."""
    methods = [
        (scheduler, "_add_request_to_queue", ["req"]),
        (scheduler, "_on_step_launch", ["batch"]),
        (scheduler, "run_batch", ["batch"]),
        (scheduler, "process_batch_result", ["batch"]),
        (scheduler, "on_idle", []),
        (retirer, "retract", ["req"]),
        (retirer, "release", ["req"]),
    ]
    fitting = [patcher.has(*method) for method in methods]
    return patcher.has_fields(fields.STEPS) and all(fitting)


class SchedulerHooks:
    def __init__(self, scheduler: Any, hello: Hello, errors: InternalErrors) -> None:
        self._scheduler = scheduler
        self._hello = hello
        self._errors = errors
        self._patcher = Patcher(self._on_error)
        self._publisher = Publisher(hello)
        self._steps: StepRecorder | None = None
        self._in_step = self._is_idle = False
        self._usage_before_retractions: float | None = None
        self._sample_due = self._peer_wait_due = 0.0
        self._lacks_room = False
        # Running, waiting, compiling, and whether its memory is released; as last sent.
        self._counts = (0, 0, 0, False)

    def install(self, *, reports_steps: bool, decode_tokens: int) -> None:
        """Every rank reports its own death."""
        scheduler, patcher = self._scheduler, self._patcher
        patcher.wrap(scheduler, "run_event_loop", after=self._on_exit, failed=self._on_death)
        if (
            reports_steps
            and patcher.has_set(scheduler, fields.SCHEDULER)
            and fits(patcher, scheduler, scheduler.request_retirer)
        ):
            caches = not scheduler.tree_cache.disable
            cache = None
            if (
                caches
                and patcher.has_fields(fields.PREFIX_CACHE)
                and patcher.has_set(scheduler, fields.CACHE_OF_SCHEDULER)
            ):
                cache = CacheHooks(scheduler, patcher, self._note_cache)
            if scheduler.device == "cpu":  # a GPU computes after the call has returned
                patcher.wrap(scheduler, "run_batch", after=self._on_computed)
            launches = patcher.switch(scheduler, "run_batch", after=self._on_launch_returned)
            model = self._hello.description.models[0] if self._hello.description else None
            self._steps = StepRecorder(
                cache, launches, caches_prefixes=caches, decode_tokens=decode_tokens, alone_as=model
            )
            self._hello.reports_cache = cache is not None
            self._wrap()
        self._hello.reports_steps = self._steps is not None
        self._hello.missing += patcher.missing

    def listen(self) -> None:
        self._publisher.listen(run_id())
        if self._hello.description is not None:
            self._publisher.wait_for_reader()

    def _wrap(self) -> None:
        scheduler, wrap = self._scheduler, self._patcher.wrap
        retirer, cache = scheduler.request_retirer, scheduler.tree_cache
        self._waits = WaitWatcher(scheduler, self._patcher)
        wrap(scheduler, "_add_request_to_queue", before=self._on_arrival)
        wrap(scheduler, "_on_step_launch", after=self._on_launch)
        wrap(scheduler, "process_batch_result", after=self._on_result)
        for name in ("on_idle", "_record_scheduler_state_for_paused_engine"):
            wrap(scheduler, name, before=self._on_idle)
        wrap(retirer, "retract", before=self._on_retraction)
        for name in ("release", "abort_retracted", "abandon"):
            wrap(retirer, name, ["req"], after=self._on_release)
        wrap(cache, "reset", after=self._on_reset)

    def _note_cache(self, report: CacheReport) -> None:
        if self._steps is not None:
            self._steps.reports.append(("cache", report))

    def _on_arrival(self, req: Any, *_: Any, **__: Any) -> None:
        if (steps := self._steps) is not None and req not in steps.sequences:
            steps.on_arrival(req, request_digest(req.http_worker_ipc, req.rid), monotonic())

    def _on_launch(self, result: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._in_step = True
        # An empty batch only joins other ranks' collectives, and a prebuilt one computes nothing.
        if (steps := self._steps) is None or not batch.reqs or batch.forward_mode.is_prebuilt():
            return
        now, self._is_idle, self._usage_before_retractions = monotonic(), False, None
        if self._publisher.needs_snapshot:
            self._publisher.needs_snapshot = False
            steps.request_snapshot()
        has_waiting = len(steps.sequences) > steps.running
        blocked = self._why_blocked(steps, batch) if has_waiting else None
        self._lacks_room = blocked in LACK_OF_ROOM
        steps.on_launch(batch, blocked, now)
        if steps.reports or steps.events:
            self._flush(steps, now)

    def _why_blocked(self, steps: StepRecorder, batch: Any) -> str | None:
        if reason := self._waits.why_blocked(batch):
            return reason
        held_elsewhere = len(steps.sequences) - steps.running - len(steps.released)
        return (
            "other" if held_elsewhere > batch.forward_mode.is_extend() * len(batch.reqs) else None
        )

    def _on_launch_returned(self, *_: Any, **__: Any) -> None:
        if self._steps is not None:
            self._steps.on_launch_returned(monotonic())

    def _on_computed(self, *_: Any, **__: Any) -> None:
        if self._steps is not None:
            self._steps.on_computed(monotonic())

    def _on_result(self, result: None, batch: Any, *_: Any, **__: Any) -> None:
        self._in_step = False
        if (steps := self._steps) is not None:
            steps.on_result(batch, now := monotonic())
            self._flush(steps, now)

    def _on_idle(self, *_: Any, **__: Any) -> None:
        """An idle scheduler calls this in a tight loop."""
        if (steps := self._steps) is None:
            return
        has_news = (
            steps.reports or steps.events or steps.released or self._count(steps) != self._counts
        )
        awaits_peer = self._awaits_peer(steps)
        if has_news or not self._is_idle or (awaits_peer and monotonic() >= self._peer_wait_due):
            self._is_idle, self._sample_due = True, 0.0
            steps.on_idle(now := monotonic())
            self._peer_wait_due = now + PEER_WAIT_INTERVAL_S
            self._flush(steps, now, awaits_peer=awaits_peer)

    def _awaits_peer(self, steps: StepRecorder) -> bool:
        """While no step runs, a request that is not in the waiting queue is in a queue for the
        handshake, for room to receive its cache, or for the transfer."""
        scheduler = self._scheduler
        is_split = bool(steps.sequences) and scheduler.disaggregation_mode.name != "NULL"
        return is_split and len(steps.sequences) > len(scheduler.waiting_queue)

    def _on_retraction(self, req: Any, *_: Any, **__: Any) -> None:
        # Read once, and first: each retraction frees tokens, so the cache no longer looks full.
        if self._usage_before_retractions is None:
            self._usage_before_retractions = self._kv_usage()
        if self._steps is not None:
            self._steps.on_retraction(req, self._usage_before_retractions, monotonic())

    def _on_release(self, result: None, req: Any, *_: Any, **__: Any) -> None:
        if self._steps is not None:
            self._steps.released.append(req)

    def _on_reset(self, *_: Any, **__: Any) -> None:
        if self._steps is not None:
            self._steps.on_reset(monotonic())

    def _on_exit(self, *_: Any, **__: Any) -> None:
        self._publisher.send(Update([("stopping", None, 0.0)]))

    def _on_death(self, error: Exception, *_: Any, **__: Any) -> None:
        found = msgspec.to_builtins(diagnose(error))
        self._publisher.send(Update([("dead", None, 0.0, found, self._in_step)]))

    def _on_error(self, target: str, error: Exception) -> None:
        self._errors.note(target, error)
        self._steps, self._hello.reports_steps = None, False
        self._publisher.send(Update([("broken", None, 0.0, target)]))

    def _kv_usage(self) -> float:
        usage = self._scheduler.pool_stats_observer.get_pool_stats().get_max_pool_usage()
        return min(float(usage), 1.0)

    def _count(self, steps: StepRecorder) -> tuple[int, int, int, bool]:
        compiling = len(self._scheduler.grammar_manager)
        waiting = len(steps.sequences) - steps.running + compiling
        return steps.running, waiting, compiling, bool(self._scheduler.weight_updater.offload_tags)

    def _flush(self, steps: StepRecorder, now: float, *, awaits_peer: bool = False) -> None:
        update, reports = Update(steps.events), steps.reports
        steps.events, steps.reports, counts = [], [], self._count(steps)
        # A plain step has its end, and its tokens.
        is_plain = len(reports) + len(update.events) <= 2
        if counts != self._counts or now >= self._sample_due or not is_plain:
            if counts[3] or self._counts[3]:
                update.events.append(("released", None, now, counts[3]))
            running, waiting, compiling, _ = self._counts = counts
            update.load = CoreLoad(
                running, waiting, self._kv_usage(), compiling, False, awaits_peer, self._lacks_room
            )
            update.durations, steps.durations = steps.durations, []
            self._sample_due = now + SAMPLE_INTERVAL_S
        self._publisher.send(update, reports)
