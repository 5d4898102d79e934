"""The interface through which an engine reports on itself."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

from msgspec.structs import replace

from inferpulse.common.clock import on_event_loop
from inferpulse.common.diagnosis import diagnose
from inferpulse.engines.prefix_cache import PrefixCache
from inferpulse.schema.cache import CacheKind, CacheShape
from inferpulse.schema.catalogue import check_emitted
from inferpulse.schema.codes import DelayCause
from inferpulse.schema.devices import DeviceSelection, Diagnosis
from inferpulse.schema.engine import Hooks, Load
from inferpulse.schema.facts import WholeStep
from inferpulse.schema.kinds.diagnostic import RecoverableNativeFailure
from inferpulse.schema.runs import Launch
from inferpulse.schema.text import clean_text
from inferpulse.server.admission.request_policy import PriorityOrder
from inferpulse.server.node.step_log import StepLog
from inferpulse.server.requests.handle import Request, as_time, report_tokens
from inferpulse.server.runtime import Runtime

BatchEntry = tuple[Request, int, int]
_MAX_BATCH_COUNT = 2**31


class Engine:
    """`pulse.engine`, and an adapter's `engine`. Its methods are thread-safe and, but for
    `failed_to_start`, do not block."""

    def __init__(self, runtime: Callable[[], Runtime]) -> None:
        self._runtime = runtime
        # Kept here too, since a `Pulse` that is forked or unpickled starts with new runtime.
        self._facts: dict[str, Any] = {}

    @property
    def hooks_enabled(self) -> bool:
        """The `engine_hooks` setting: whether to hook the engine's other processes too."""
        return self._runtime().config.engine_hooks

    def describe(
        self,
        name: str | None = None,
        *,
        context_tokens: int | None = None,
        block_size: int | None = None,
        kv_capacity_tokens: int | None = None,
        batch_slots: int | None = None,
        max_requests: int | None = None,
        version: str | None = None,
        stages: Sequence[str] | None = None,
        shared: bool | None = None,
        step_tokens: int | None = None,
        chunk_tokens: int | None = None,
        priority_order: PriorityOrder | None = None,
        priority_header: str | None = None,
    ) -> None:
        """Give the engine's sizes, from which context limits and capacity are worked out.
        `block_size` is the unit in which it reuses a cached prefix. `max_requests` caps
        `max_concurrent`. `shared` says that other workers feed it too.

        `step_tokens` is the most tokens in a step, and `chunk_tokens` the most of one prompt.
        `priority_order` says that it schedules by the body's `priority`, or by `priority_header`
        before that, and which end goes first."""
        if priority_order not in (None, *get_args(PriorityOrder)):
            raise ValueError(
                f"priority_order must be lower_first or higher_first, not {priority_order!r}."
            )
        sizes = {
            "context_tokens": context_tokens,
            "block_size": block_size,
            "kv_capacity_tokens": kv_capacity_tokens,
            "batch_slots": batch_slots,
            "max_requests": max_requests,
            "step_tokens": step_tokens,
            "chunk_tokens": chunk_tokens,
        }
        for field, size in sizes.items():
            if size is not None and not _count(size):
                raise ValueError(f"{field} must be a whole number above zero, not {size!r}.")
        given = {
            "name": clean_text(name),
            "version": clean_text(version),
            "stages": None if stages is None else _names(stages),
            "shared": shared,
            "priority_order": priority_order,
            "priority_header": priority_header.lower().encode() if priority_header else None,
            **{field: _count(size) for field, size in sizes.items()},
        }
        self._facts.update((field, value) for field, value in given.items() if value is not None)
        self._runtime().engine.describe(**self._facts)

    def set_models(self, models: Sequence[str], adapters: Sequence[str] = ()) -> None:
        """The models and LoRA adapters that are served now."""
        self._runtime().engine.set_models(_names(models), _names(adapters))

    def set_devices(
        self, devices: Sequence[str] | None, *, certain: bool = True, total: int | None = None
    ) -> None:
        """Before serving begins: the GPUs in use, as in `CUDA_VISIBLE_DEVICES`, or `None` for
        all. Where it is not `certain` that each is used, their faults only degrade the node.
        `total` is the engine's number of GPUs on all hosts. With fewer here, energy is unknown."""
        entries = None if devices is None else tuple(map(str, devices))
        self._runtime().engine.set_devices(DeviceSelection(entries, certain=certain), total)

    def set_hooks(
        self,
        hooks: Hooks | None,
        *,
        every_step: bool = False,
        has_work: Callable[[], bool] | None = None,
        is_busy: Callable[[], bool] | None = None,
    ) -> None:
        """Say that every request will be reported: live with `scheduler`, with `api` if
        scheduling is learnt only with the next token, and with `None` no longer. `every_step`
        says whether silence is a stall. `has_work` says whether anything, tracked or not, waits
        for a step. `is_busy` says whether a drain must wait, and is `has_work` unless given."""
        runtime = self._runtime()
        if hooks is None and runtime.engine.facts.hooks is not None:
            runtime.requests.note_reports_lost()
        runtime.engine.set_hooks(hooks, every_step=every_step, has_work=has_work, is_busy=is_busy)

    def step(
        self,
        *,
        running: int | None = None,
        waiting: int | None = None,
        kv_usage: float | None = None,
        rank: int = 0,
        durations: Sequence[float] | None = None,
        batch: Iterable[BatchEntry] | None = None,
    ) -> None:
        """Call after every step. From the first call on, work with no step is a stall.
        A value that is not a count, or not from 0 to 1, is taken as unknown.

        To report several steps at once, or none, give in `durations` the seconds of each that
        computed something. `rank` tells apart data-parallel engines.

        `batch` lists the step's sequences, each as (request, its new tokens in this step, its
        tokens from before it). Delays between requests, and GPU time, follow from that."""
        runtime = self._runtime()
        try:
            load = Load(_count(running), _count(waiting), _share(kv_usage))
            runtime.engine.step(load, rank, durations)
            if batch is not None:
                _log_batch(runtime, batch, load, rank, durations)
        except Exception as error:
            runtime.errors.record("engine_hook", error)

    def step_log(self, rank: int = 0) -> StepLog:
        """In place of `step(batch=)`, for an adapter that reports only what changes."""
        return self._runtime().step_logs.of_rank(rank)

    def prefix_cache(
        self, capacity_tokens: int, block_size: int = 1, *, kind: CacheKind = "lru", rank: int = 0
    ) -> PrefixCache:
        """Call it once for each rank, to have misses explained. `block_size` is the unit in which
        a prefix is reused. `kind` is `other_policy` unless the least recently used goes first,
        `hybrid_cache` if some layers keep less than others, and `offload` with a second tier."""
        if not (_count(capacity_tokens) and _count(block_size)):
            sizes = f"{capacity_tokens!r} and {block_size!r}"
            raise ValueError(f"A cache's sizes must be whole numbers above zero, not {sizes}.")
        if kind not in get_args(CacheKind):
            raise ValueError(f"kind must be one of {', '.join(get_args(CacheKind))}, not {kind!r}.")
        self._explain_misses()
        return PrefixCache(
            CacheShape(int(capacity_tokens), int(block_size), kind),
            rank,
            lambda fact: self._runtime().link.send(fact),
            lambda: self._runtime().clock.monotonic(),
            lambda: self._runtime().errors.guard("engine_hook"),
        )

    def _explain_misses(self) -> None:
        """From now on, the parts of each request's body are hashed."""
        self._facts["reports_cache"] = True
        self.describe()

    def _record_launch(self, launch: Launch) -> None:
        self._facts["launch"] = launch
        self.describe()

    def _pair(self) -> None:
        """Each request's other half runs on another node, which waits for this one."""
        runtime = self._runtime()
        runtime.engine.describe(is_paired=True)
        if runtime.node.gate.is_configured:
            message = (
                "admission limits are off on this disaggregated node: a request that it held or "
                "refused would block its other half. Set the limits in the router"
            )
            runtime.notices.warn("admission_paired", message, "engine")

    def _release_prefills(self, release: Callable[[str, dict[str, Any]], object]) -> None:
        self._runtime().engine.describe(release_prefill=release)

    def set_advice(self, advice: Mapping[DelayCause, str]) -> None:
        """For each cause of delay, the engine's own setting that would help, as a sentence."""
        self._runtime().engine.describe(advice=dict(advice))

    def tokens(self, counts: Iterable[tuple[Request, int, int]]) -> None:
        """`request.tokens(n, index=index)` for each (request, index, n), at less cost."""
        report_tokens(self._runtime().requests, counts)

    def report(
        self, kind: str, /, *, request: Request | None = None, at: float | None = None, **data: Any
    ) -> None:
        """As `Pulse.emit`, or `Request.emit`, but the event's source is `engine`."""
        checked, at = check_emitted(kind, data), as_time(at)
        if request is None:
            self._runtime().events.publish_data(*checked, "engine", at=at)
        else:
            request._emit(*checked, "engine", at)

    def fall_back(self, feature: str, message: str) -> None:
        """Tell the operator, once, that `feature` is not available and what follows from that."""
        self._runtime().notices.fallback(feature, message, "engine")

    def hook_failed(self, error: Exception) -> None:
        """Count an error in the adapter's own code, and log the first."""
        runtime = self._runtime()
        runtime.errors.note(f"{runtime.engine.facts.name or 'engine'}_hook", error)

    def warming_up(self, until: Callable[[], bool]) -> None:
        """For an engine that sends itself requests over HTTP before it serves. Until the function
        returns true, the node is `starting`, and no request from this host is tracked or
        refused."""
        self._runtime().engine.warm_up(until)

    def asleep(self) -> None:
        """The engine is paused on purpose: the node is unready, but not stalled."""
        self._runtime().engine.set_asleep(True)

    def awake(self) -> None:
        self._runtime().engine.set_asleep(False)

    def faulted(self, error: BaseException | Diagnosis | None = None) -> None:
        """The engine serves nothing until it has `recovered`: the node is unready, but live.
        Call it again with the error, if that is learnt later."""
        runtime = self._runtime()
        with runtime.errors.guard("engine_hook"):
            # First, so that whoever reads of the cause finds the node unready.
            runtime.engine.set_faulted(True)
            if error is not None:
                found = _diagnosis(error)
                error_type = clean_text(found.error_type)
                if found.cause == "out_of_memory":
                    runtime.failures.report_out_of_memory(found, "engine")
                runtime.events.publish(RecoverableNativeFailure(found.cause, error_type), "engine")
                message = f"the engine faulted with {error_type or 'an error'}, and awaits recovery"
                runtime.notices.warn("engine_faulted", message, "engine")

    def recovered(self) -> None:
        runtime = self._runtime()
        runtime.notices.clear("engine_faulted", "engine")
        runtime.engine.set_faulted(False)

    def ran_out_of_memory(self, error: BaseException | Diagnosis) -> None:
        """An allocation failed, and the engine has neither died nor faulted of it."""
        runtime = self._runtime()
        with runtime.errors.guard("engine_hook"):
            found = replace(_diagnosis(error), cause="out_of_memory")
            runtime.failures.report_out_of_memory(found, "engine")

    def died(self, error: BaseException | Diagnosis | None = None) -> None:
        """The engine is gone for good: liveness fails and requests are refused."""
        runtime = self._runtime()
        with runtime.errors.guard("engine_hook"):
            runtime.failures.engine_died(_diagnosis(error))

    def exited(self, error: BaseException | Diagnosis | None = None) -> None:
        """As `died`, unless the server is stopping and the engine left no work undone. A signal
        to the whole process group ends an engine's process in that way."""
        runtime = self._runtime()
        if not runtime.engine.node_stopped and (
            not runtime.node.drain.stopping or runtime.engine.has_work()
        ):
            self.died(error)

    def failed_to_start(self, error: BaseException | Diagnosis | None = None) -> None:
        """For a process that will never serve. Blocks for up to 4 s to write the incident."""
        self._runtime().record_failed_start(_diagnosis(error))


def _log_batch(
    runtime: Runtime,
    batch: Iterable[BatchEntry],
    load: Load,
    rank: int,
    durations: Sequence[float] | None,
) -> None:
    rows, seconds = None, None
    try:
        seconds = float(sum(durations)) if durations else None
        rows = _read_rows(batch)
    except (TypeError, ValueError):
        message = (
            "a step was left out of the log: each entry of its batch must be (request, new "
            "tokens, context tokens), with two whole numbers that are not negative"
        )
        runtime.notices.warn("step_batch", message, "engine")
    seconds = seconds if seconds is not None and 0 <= seconds < math.inf else None
    step = rank, seconds, rows, on_event_loop(), load.waiting, load.kv_usage
    runtime.link.record(WholeStep(runtime.clock.monotonic(), *step))


def _read_rows(batch: Iterable[Any]) -> list[tuple[str | None, int, int]]:
    """Raises `TypeError` or `ValueError` unless each entry is a `BatchEntry`."""
    rows = []
    for request, new_tokens, context in batch:
        if not isinstance(request, Request):
            raise TypeError("not a request")
        new_tokens, context = int(operator.index(new_tokens)), int(operator.index(context))
        if not (0 <= new_tokens < _MAX_BATCH_COUNT and 0 <= context < _MAX_BATCH_COUNT):
            raise ValueError("not a count")
        if new_tokens:
            rows.append((request.id, new_tokens, context))
    return rows


def _diagnosis(error: BaseException | Diagnosis | None) -> Diagnosis:
    return error if isinstance(error, Diagnosis) else diagnose(error)


def _names(names: Sequence[str]) -> list[str]:
    return [
        text
        for name in ([names] if isinstance(names, str) else names)
        if (text := clean_text(name))
    ]


def _count(value: Any) -> int | None:
    try:
        return int(value) if operator.index(value) >= 0 else None
    except TypeError:
        return None


def _share(value: Any) -> float | None:
    try:
        return float(value) if 0 <= value <= 1 else None
    except (TypeError, ValueError):
        return None
