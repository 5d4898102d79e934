"""Applies each fact to the part that it is about."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from inferpulse.companion.analysis.requests.transitions import engine, http
from inferpulse.companion.analysis.steps.ranks import SHARED
from inferpulse.companion.analysis.steps.whole_batches import Row, WholeBatch
from inferpulse.companion.workers import Worker
from inferpulse.schema import facts
from inferpulse.schema.catalogue import find_kind
from inferpulse.schema.messages import Batch, Restate, StepsLost

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion

BEHIND_S = 1.0


class FactReader:
    def __init__(self, companion: "Companion") -> None:
        # The worker whose facts are being applied.
        self.source: Worker | None = None
        self.is_behind = False
        self._companion = companion
        self._requests = requests = companion.requests
        apply = requests.apply
        self._handlers: dict[type, Callable[[Worker, Any], object]] = {
            facts.Received: lambda worker, f: requests.open(worker.context, f),
            facts.BodyRead: lambda _, f: apply(f.request, http.body_read, f.at, f),
            facts.PolicyChosen: lambda _, f: apply(
                f.request, http.policy_known, f.at, f.tenant, f.priority, f.targets
            ),
            facts.Predicted: lambda _, f: apply(f.request, http.predicted, f.at, f.ttft_s),
            facts.Queued: lambda _, f: apply(f.request, http.queued, f.at, f.ahead),
            facts.Held: lambda _, f: apply(f.request, http.held, f.at, f.rule),
            facts.TurnedAway: lambda _, f: apply(f.request, http.held, f.at, f.refused),
            facts.Admitted: lambda _, f: apply(f.request, http.admitted, f.at),
            facts.ResponseStarted: lambda _, f: apply(
                f.request, http.response_started, f.at, f.status_code, f.streams
            ),
            facts.ResponseAdvanced: lambda _, f: apply(
                f.request, http.response_advanced, f.at, f.response, f.is_only_source
            ),
            facts.Ended: lambda _, f: requests.end(f),
            facts.Reported: lambda _, f: apply(f.request, getattr(engine, f.name), f.at, *f.values),
            facts.Tokens: lambda worker, f: requests.add_tokens(worker.context, f),
            facts.Bound: self._bound,
            facts.Steps: self._steps,
            facts.WholeStep: self._whole_step,
            facts.CacheUsed: self._cache_used,
            facts.StepsTimed: self._steps_timed,
            facts.EngineDescribed: self._engine_described,
            facts.RanOutOfMemory: lambda _, f: companion.faults.ran_out_of_memory(
                f.diagnosis, f.source, f.at
            ),
            facts.EngineDied: lambda w, f: companion.faults.engine_died(w.context.engine_id, f),
            facts.Emitted: self._emitted,
            facts.TenantsListed: self._tenants_listed,
            facts.Starting: lambda _, f: companion.start(),
            facts.Serving: lambda _, f: companion.note_serving(f),
            facts.DevicesChosen: lambda _, f: companion.watch_devices(f),
            facts.ConditionsChanged: self._conditions_changed,
            facts.DrainChanged: lambda w, f: companion.node_events.note_drain(w.instance, f),
            facts.Retiring: self._retiring,
            facts.Stopped: lambda _, f: companion.node_events.note_stop(f),
            facts.StatusRead: self._status_read,
            facts.Ticked: lambda worker, f: requests.tick(worker.instance, f.at),
            facts.LoopWasLate: lambda w, f: companion.attribution.note_late_loop(w.instance, f),
            facts.Subscribed: self._subscribed,
            facts.SpanEnded: lambda _, f: companion.exporters.add_span(f),
        }

    def apply(self, worker: Worker, batch: Batch, *, is_replay: bool) -> None:
        """One that has been applied before is passed over. In strict mode the first error is
        raised, once the rest have been applied."""
        companion, handlers, errors = self._companion, self._handlers, list[Exception]()
        if batch.first < worker.applied:
            return
        self.is_behind = companion.bus.clock.monotonic() - batch.at > BEHIND_S
        with companion.bus.applying(is_replay=is_replay):
            self.source = worker
            if batch.first > worker.applied:
                self._note_gap(worker, batch.first - worker.applied)
            worker.applied, worker.heard_at = batch.first + len(batch.facts), batch.at
            for fact in batch.facts:
                try:
                    handlers[type(fact)](worker, fact)
                except Exception as error:
                    companion.errors.note("tracker", error)
                    errors.append(error)
            companion.attribution.note_heard(worker.instance, batch.at, batch.late_since)
            self.source = None
        if errors and companion.errors.strict:
            raise errors[0]

    def _note_gap(self, worker: Worker, lost: int) -> None:
        """The end of any request that was in flight may be among the lost facts."""
        companion = self._companion
        companion.workers.lost_facts += lost
        self._requests.lose(worker.instance, worker.heard_at, has_all_reports=False)
        companion.attribution.ranks.lose(worker.context.engine_id)
        companion.attribution.caches.note_lost(worker.context.engine_id, worker.heard_at)
        companion.start()
        companion.tell(worker, Restate())

    def _bound(self, worker: Worker, fact: facts.Bound) -> None:
        self._companion.attribution.ranks.bound[worker.context.engine_id].add(fact)

    def _steps(self, worker: Worker, fact: facts.Steps) -> None:
        companion, is_numbered = self._companion, fact.number is not None
        receiver = companion.attribution.ranks.receiver_for((worker.context.engine_id, fact.rank))
        if not (is_numbered or (fact.reports and companion.workers.speaks_for_engine(worker))):
            receiver.source = receiver.source or worker.instance
            return
        if not is_numbered and receiver.source not in (None, worker.instance):
            receiver.lose()  # two workers' own logs cannot be joined
        receiver.receive(worker.instance, fact)
        if receiver.is_lost and not is_numbered and ["lost"] not in map(_as_list, fact.reports):
            companion.tell(worker, StepsLost(fact.rank))

    def _whole_step(self, worker: Worker, fact: facts.WholeStep) -> None:
        batch, find, context = None, self._requests.get, worker.context
        if fact.rows is not None:
            rows = [
                Row(find(request) if request else None, *sizes) for request, *sizes in fact.rows
            ]
            load = fact.waiting, context.engine.facts.batch_slots, fact.kv_usage
            batch = WholeBatch(fact.at, fact.seconds, rows, fact.on_loop, *load)
        if self._companion.workers.speaks_for_engine(worker):
            self._companion.attribution.ranks.add_batch((context.engine_id, fact.rank), batch)

    def _cache_used(self, worker: Worker, fact: facts.CacheUsed) -> None:
        self._companion.attribution.caches.note(worker.context.engine_id, fact)

    def _steps_timed(self, worker: Worker, fact: facts.StepsTimed) -> None:
        if self._companion.workers.speaks_for_engine(worker):
            self._companion.step_windows.add(fact.at, fact.steps, fact.durations, fact.running)

    def _engine_described(self, worker: Worker, fact: facts.EngineDescribed) -> None:
        context, attribution = worker.context, self._companion.attribution
        context.engine.describe(fact.facts)
        worker.total_devices = fact.total_devices
        self._companion.planning.run_log.note_engine(fact)
        if fact.shared and context.engine_id != SHARED:
            attribution.ranks.drop(context.engine_id)
            context.engine_id = SHARED
        if fact.advice:
            attribution.set_advice(fact.advice)

    def _tenants_listed(self, worker: Worker, fact: facts.TenantsListed) -> None:
        self._companion.attribution.usage.list_tenants(list(fact.tenants))
        self._companion.planning.run_log.note_tenants(fact.tenants)

    def _emitted(self, worker: Worker, fact: facts.Emitted) -> None:
        companion, kind, data = (
            self._companion,
            find_kind(fact.kind),
            msgspec.json.decode(fact.data),
        )
        if fact.request is not None:
            return self._requests.emit(fact.request, fact.at, kind, data, fact.source)
        if kind.name == "node_starting" and not companion.node_events.note_start():
            return None
        if fact.source != "engine" or companion.workers.speaks_for_engine(worker):
            companion.bus.publish_data(kind, data, fact.source, at=fact.at)
        return None

    def _conditions_changed(self, worker: Worker, fact: facts.ConditionsChanged) -> None:
        worker.conditions = fact.conditions
        self._companion.assess_health(fact.at)

    def _retiring(self, worker: Worker, fact: facts.Retiring) -> None:
        worker.is_retiring = True

    def _status_read(self, worker: Worker, fact: facts.StatusRead) -> None:
        companion = self._companion
        worker.status, worker.status_at = fact.status, fact.at
        if all(one.status_at <= fact.at for one in companion.workers.all()):
            companion.workers.last_status = fact.status
        companion.incidents.note_status()

    def _subscribed(self, worker: Worker, fact: facts.Subscribed) -> None:
        if fact.only is None:
            worker.subscribers.pop(fact.name, None)
        else:
            worker.subscribers[fact.name] = fact.only
        if (session := self._companion.sessions.get(worker.instance)) is not None:
            session.update_subscribers()


def _as_list(report: Any) -> object:
    return list(report) if isinstance(report, tuple) else report
