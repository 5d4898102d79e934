"""Hooks in the engine core, on the live scheduler, whatever its class.

They look only at new, preempted and still-prefilling requests, so a plain decode step costs a few
checks at any batch size. They never call the `take_*` methods, which consume vLLM's own data.
"""

from collections import defaultdict
from itertools import chain
from time import monotonic
from typing import Any

from inferpulse.common.channel import encode
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.engines.channel import Hello, Publisher
from inferpulse.engines.patching import Patcher
from inferpulse.engines.updates import LACK_OF_ROOM, CoreLoad, SchedulerEvent, Update
from inferpulse.engines.vllm import fields
from inferpulse.engines.vllm.cache_hooks import CacheHooks, reuse_unit
from inferpulse.engines.vllm.failure_hooks import FailureHooks
from inferpulse.engines.vllm.memory_errors import MemoryErrorInbox
from inferpulse.engines.vllm.outputs import OutputHooks, untag
from inferpulse.engines.vllm.step_recorder import StepRecorder
from inferpulse.engines.vllm.transport import Sender
from inferpulse.engines.vllm.waiting import WaitWatcher, kv_usage

SAMPLE_INTERVAL_S = 0.2
_COMPILING = "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR"


class SchedulerHooks:
    def __init__(self, core: Any, errors: InternalErrors, inbox: MemoryErrorInbox) -> None:
        # Python's API servers, which get updates on vLLM's own queue.
        self._clients: set[int] = set()
        # For a server outside the front end, which also needs what `_outputs` reports.
        self._publisher: Publisher | None = None
        self._outputs: OutputHooks | None = None
        self._errors = errors
        self._scheduler = scheduler = core.scheduler
        self._send = Sender(core).send
        self._pending: defaultdict[int, list[SchedulerEvent]] = defaultdict(list)
        self._prefilling: dict[str, tuple[Any, int]] = {}
        self._preempted: dict[str, Any] = {}
        self._broken: set[str] = set()
        # In the step that is being scheduled: each new request, with its cached tokens.
        self._started: list[tuple[Any, int]] = []
        self._step_times: list[float] = []
        # When the step in progress began; 0 while the engine is idle.
        self._step_began = 0.0
        self._sample_due = 0.0
        # As last sent.
        self._counts = (0, 0)
        self._load = CoreLoad(0, 0, 0.0)
        self.steps: StepRecorder | None = None
        self.cache: CacheHooks | None = None
        self._waits: WaitWatcher | None = None

        self._patcher = patcher = Patcher(self._on_error)
        self.missing = patcher.missing
        needed = ("schedule", "update_from_output", "get_request_counts")
        fitting = [patcher.has(scheduler, name) for name in needed]
        self.working = patcher.has_fields(fields.SCHEDULER) and all(fitting)
        self._failures = FailureHooks(core, patcher, inbox, self._send_to_all, self._send_to_one)
        if not self.working:
            return
        connectors = scheduler.connector, scheduler.ec_connector
        self._connectors = [connector for connector in connectors if connector is not None]
        transfers = scheduler.connector is not None and patcher.has_fields(fields.KV_TRANSFERS)
        patcher.wrap(scheduler, "schedule", after=self._on_schedule)
        patcher.wrap(
            scheduler,
            "update_from_output",
            ["scheduler_output", "model_runner_output"],
            before=self._on_transfers if transfers else None,
            after=self._on_step,
        )
        patcher.wrap(scheduler, "_preempt_request", ["request"], before=self._on_preemption)
        patcher.wrap(scheduler, "reset_prefix_cache", after=self._on_reset)
        patcher.wrap(scheduler, "set_pause_state", ["pause_state"], after=self._on_pause)
        if (sentinel := getattr(core, "ft_sentinel", None)) is not None:
            patcher.wrap(sentinel, "on_fault", after=self._on_fault)
        if patcher.has_fields(fields.STEP_LOG) and patcher.wrap(
            scheduler, "add_request", ["request"], before=self._on_arrival
        ):
            self._waits = waits = WaitWatcher(scheduler, patcher)
            queue = getattr(core, "batch_queue", None)
            executor = getattr(core, "model_executor", None)
            self._launches = patcher.switch(executor, "execute_model", after=self._on_launched)
            self.steps = StepRecorder(scheduler, waits, self._launches, queue, monotonic())
            if (
                patcher.has_fields(fields.PREFIX_CACHE)
                and scheduler.kv_cache_manager.enable_caching
            ):
                self.cache = CacheHooks(scheduler, patcher, self.steps.note_cache)
        if scheduler.connector is not None:
            lookup = "get_num_new_matched_tokens"
            patcher.wrap(scheduler.connector, lookup, ["request"], failed=self._on_lookup_error)

    def add_client(self, client_index: int) -> None:
        """An API server that wants the events."""
        self._clients.add(client_index)
        if self.steps is not None:
            self.steps.request_snapshot()

    def publish(self, core: Any, run: str, hello: Hello) -> Publisher:
        """Report everything on a channel of our own, from now on."""
        self._publisher = publisher = Publisher(hello)
        outputs = None
        if self.working:
            outputs = OutputHooks(
                core,
                self._patcher,
                lambda events: publisher.send(Update(events)),
                lambda events: self._flush(monotonic(), events=events),
            )

        def on_request(request: Any, *_: Any, **__: Any) -> None:
            request_id = untag(run, request)  # even once the other hooks have failed
            if self._outputs is not None:
                self._outputs.on_arrival(request, request_id)

        wrap = self._patcher.wrap
        if wrap(core, "preprocess_add_request", ["request"], before=on_request) and outputs:
            self._outputs = outputs if outputs.working and self.steps is not None else None
        if (sentinel := getattr(core, "ft_sentinel", None)) is not None:
            recovered = Update([("recovered", None, 0.0)])
            wrap(sentinel, "_mark_healthy", after=lambda *_, **__: publisher.send(recovered))
        hello.reports_steps, hello.reports_cache = self._outputs is not None, self.cache is not None
        hello.missing += self.missing
        hello.page_size = reuse_unit(self._scheduler) if self.working else 1
        publisher.listen(run)
        return publisher

    def _on_arrival(self, request: Any, *_: Any, **__: Any) -> None:
        if self.steps is not None:
            self.steps.on_arrival(request, monotonic())

    def _on_launched(self, *_: Any, **__: Any) -> None:
        self._launches.turn(False)
        if self.steps is not None:
            self.steps.on_launch_returned(monotonic())

    def _on_fault(self, *_: Any, **__: Any) -> None:
        if self.steps is not None:
            self.steps.lose()
        self._flush(monotonic())

    def _on_schedule(self, output: Any, *_: Any, **__: Any) -> None:
        now, steps = monotonic(), self.steps
        self._step_began = self._step_began or now
        if output.scheduled_new_reqs or self._preempted or output.scheduled_encoder_inputs:
            self._note_changes(output)
        cache, finished = self.cache, output.finished_req_ids
        if finished and self._outputs and (unseen := self._outputs.on_removed(finished, now)):
            self._flush(now, events=unseen)
        if cache is not None and (self._started or finished or cache.evicted_blocks):
            started, self._started = self._started, []
            cache.on_schedule(finished, started, now)
        if steps is not None:
            steps.on_schedule(output, now)
        if self._waits is not None and self._waits.last_seen is not None:
            self._waits.reset()
        # A message of our own costs the API server more than all else, so news waits if it can.
        is_urgent = self._pending or (steps is not None and steps.is_urgent)
        if is_urgent and not (steps is not None and steps.is_behind_a_short_step):
            self._flush(now)

    def _note_changes(self, output: Any) -> None:
        requests = self._scheduler.requests
        for new in output.scheduled_new_reqs:
            if new.req_id not in self._preempted:
                self._note_scheduled(requests[new.req_id], new.num_computed_tokens)
        for request_id, request in list(self._preempted.items()):
            if request_id in output.num_scheduled_tokens:
                self._note(request, "resumed")
            elif not request.is_finished():
                continue
            del self._preempted[request_id]
        for request_id, inputs in output.scheduled_encoder_inputs.items():
            self._note(requests[request_id], "media_started", len(inputs))

    def _note_scheduled(self, request: Any, computed: int) -> None:
        scheduler, stats = self._scheduler, request.prefill_stats
        cached = external = None
        if stats and (scheduler.connector or scheduler.kv_cache_manager.enable_caching):
            cached, external = stats.num_cached_tokens, stats.num_external_cached_tokens
        self._note(request, "scheduled", request.num_prompt_tokens, cached, external)
        self._prefilling[request.request_id] = request, computed
        if self.cache is not None and cached is not None:
            self._started.append((request, cached))

    def _on_step(self, result: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
        if scheduler_output.scheduled_encoder_inputs:
            for request_id in scheduler_output.scheduled_encoder_inputs:
                self._note_by_id(request_id, "media_completed")
        if self._prefilling:
            self._note_prefill_chunks()
        now, counts = monotonic(), self._scheduler.get_request_counts()
        if (steps := self.steps) is not None:
            steps.on_output(scheduler_output, now, counts[0])
        # With no start, it only empties the pipeline. With no tokens, it computed nothing.
        if self._step_began and scheduler_output.total_num_scheduled_tokens:
            self._step_times.append(now - self._step_began)
        if counts[0]:  # another step follows
            self._step_began = now
            news = (
                counts != self._counts
                or (now >= self._sample_due and self._step_times)
                or (self._connectors and self._is_transferring(counts) != self._load.transferring)
            )
        else:  # it may be the last, or one of a thousand a second that change nothing
            self._step_began = 0.0
            news = bool(self._step_times) or self._read_load() != self._load
        events = None if self._outputs is None else self._outputs.on_step(result, now)
        # Events must come before the step's tokens.
        if self._pending or news or (steps is not None and steps.is_urgent):
            # Fault recovery makes an empty step of its own, whose result may not be sent.
            self._flush(
                now, result if scheduler_output.total_num_scheduled_tokens else None, events
            )
        elif events and self._publisher is not None:
            self._publisher.send(Update(events))

    def _read_load(self) -> CoreLoad:
        scheduler = self._scheduler
        running, waiting = counts = scheduler.get_request_counts()
        requests = scheduler.requests.values() if waiting and not running else ()
        compiling = sum(request.status.name == _COMPILING for request in requests)
        usage = kv_usage(scheduler)
        lacks_room = bool(waiting and self.steps and self.steps.blocked in LACK_OF_ROOM)
        transferring = self._is_transferring(counts)
        return CoreLoad(running, waiting, usage, compiling, transferring, lacks_room=lacks_room)

    def _is_transferring(self, counts: tuple[int, int]) -> bool:
        """The scheduler keeps a finished request until a connector is done with its blocks."""
        return any(
            len(self._scheduler.requests) > sum(counts)
            or getattr(connector, "has_pending_push_work", bool)()
            for connector in self._connectors
        )

    def _note_prefill_chunks(self) -> None:
        for request_id, (request, reported) in list(self._prefilling.items()):
            # The count advances when a chunk is scheduled, which is before it is computed.
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            if (
                computed >= request.num_prompt_tokens
                or request.num_output_tokens
                or request.is_finished()
            ):
                del self._prefilling[request_id]
            elif computed > 0 and computed != reported and request_id not in self._preempted:
                self._note(request, "prefill_progress", computed)
                self._prefilling[request_id] = request, computed

    def _on_transfers(self, scheduler_output: Any, model_runner_output: Any, *_: Any) -> None:
        """Before the update, which frees the requests that these results are about."""
        scheduler, transfers = self._scheduler, model_runner_output.kv_connector_output
        failed = set(getattr(transfers, "failed_recving", None) or ())
        if invalid := getattr(transfers, "invalid_block_ids", None):
            blocks_of = scheduler.kv_cache_manager.get_block_ids
            failed.update(r for r in scheduler.requests if not invalid.isdisjoint(blocks_of(r)[0]))
        for request_id in failed:
            recomputed = bool(scheduler.recompute_kv_load_failures)
            self._note_by_id(request_id, "runtime_state_import_failed", {})
            self._note_by_id(request_id, "prompt_cache_restore_error", {"recomputed": recomputed})
            if recomputed:
                self._note_by_id(request_id, "recoverable_native_failure", {"cause": "unknown"})
        loaded = set(getattr(transfers, "finished_recving", None) or ())
        if getattr(scheduler_output, "has_sync_kv_loads", False):
            loaded.update(new.req_id for new in scheduler_output.scheduled_new_reqs)
        for request_id in loaded - failed:
            stats = getattr(scheduler.requests.get(request_id), "prefill_stats", None)
            if stats and stats.num_external_cached_tokens:
                imported = {"tokens": stats.num_external_cached_tokens}
                self._note_by_id(request_id, "runtime_state_import_completed", imported)
        for request_id in getattr(transfers, "finished_sending", None) or ():
            self._note_by_id(request_id, "runtime_state_export_completed", {})

    def _on_preemption(self, request: Any, *_: Any, **__: Any) -> None:
        # Read now: once its blocks are freed, the cache no longer looks full.
        self._note(request, "preempted", kv_usage(self._scheduler))
        self._preempted[request.request_id] = request

    def _on_reset(self, succeeded: bool, *_: Any, **__: Any) -> None:
        if succeeded:
            if self.cache is not None:
                self.cache.on_reset(monotonic())
            self._flush(monotonic())  # it may have freed a paused engine's blocks
            self._send_to_all("reset")

    def _on_pause(self, result: None, pause_state: Any) -> None:
        self._step_began = 0.0
        if self.steps is not None:
            self.steps.on_pause()
        self._failures.note_working()
        self._send_to_all("paused", pause_state.name != "UNPAUSED")

    def _on_lookup_error(self, error: Exception, request: Any, *_: Any, **__: Any) -> None:
        self._note(request, "cache_lookup_error", {"error_type": type(error).__name__})

    def _on_error(self, target: str, error: Exception) -> None:
        self._errors.note(target, error)
        self.steps = self.cache = self._outputs = None
        self._prefilling.clear()
        self._preempted.clear()
        if target not in self._broken:
            self._broken.add(target)
            update = Update([("broken", None, monotonic(), target)])
            for client in self._clients:
                self._send(client, update)
            if self._publisher is not None:
                self._publisher.send(update)

    def _note(self, request: Any, name: str, *values: object) -> None:
        self._pending[request.client_index].append((name, request.request_id, monotonic(), *values))

    def _note_by_id(self, request_id: str, name: str, *values: object) -> None:
        if (request := self._scheduler.requests.get(request_id)) is not None:
            self._note(request, name, *values)

    def _send_to_all(self, name: str, *values: object) -> None:
        pending, self._pending = self._pending, defaultdict(list)
        event = name, None, monotonic(), *values
        for client in self._clients:
            self._send(client, Update([*pending[client], event]))
        if self._publisher is not None:
            self._publisher.send(Update([*chain(*pending.values()), event]))

    def _send_to_one(self, name: str, *values: object) -> None:
        """For what each node must count once. Safe on any thread."""
        update = Update([(name, None, monotonic(), *values)])
        if clients := self._clients.copy():
            self._send(min(clients), update)
        if self._publisher is not None:
            self._publisher.send(update)

    def _flush(
        self,
        now: float,
        step_messages: dict[int, Any] | None = None,
        events: list[SchedulerEvent] | None = None,
    ) -> None:
        """Send the events, each update with a sample of the load that also counts the steps.
        `events` are those of `_outputs`."""
        self._load = load = self._read_load()
        self._counts, times, self._step_times = (load.running, load.waiting), self._step_times, []
        if times:
            self._sample_due = now + SAMPLE_INTERVAL_S
            self._failures.note_working()
        steps_before, reports = (0, []) if self.steps is None else self.steps.take(now)
        shared = load, times, encode(reports) if reports else None, steps_before
        try:
            for client in self._clients:
                update = Update(self._pending.get(client, []), *shared)
                self._send(client, update, step_messages.get(client) if step_messages else None)
            if (publisher := self._publisher) is not None:
                publisher.send(Update([*chain(*self._pending.values()), *(events or ())], *shared))
                if publisher.needs_snapshot and self.steps is not None:
                    publisher.needs_snapshot = False
                    self.steps.request_snapshot()
        finally:
            self._pending.clear()
