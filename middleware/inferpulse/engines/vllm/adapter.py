"""Attaches a node to the vLLM engine behind it, as deeply as this version of vLLM allows."""

import asyncio
import contextvars
import sys
import time
from typing import Any

import msgspec

from inferpulse.common.clock import call_on
from inferpulse.engines import Adapter, Diagnosis, Engine, Server
from inferpulse.engines.background import hook_background_responses
from inferpulse.engines.changes import ChangeReporter
from inferpulse.engines.detached import admin_process
from inferpulse.engines.loads import LoadReporter
from inferpulse.engines.patching import Patcher
from inferpulse.engines.plugins import show_warnings
from inferpulse.engines.receiver import Handler, UpdateReceiver
from inferpulse.engines.startup import report_startup
from inferpulse.engines.updates import CoreLoad
from inferpulse.engines.vllm import fields, transport
from inferpulse.engines.vllm.advice import advice_for
from inferpulse.engines.vllm.description import describe, describe_capacity
from inferpulse.engines.vllm.fault_tolerance import FaultWatch
from inferpulse.engines.vllm.prompts import hook_prompts
from inferpulse.engines.vllm.scaling import ScalingWatch, is_retired
from inferpulse.engines.vllm.sequences import SequenceTracker
from inferpulse.engines.vllm.server import find_server, is_shared
from inferpulse.engines.vllm.supervisor import refuse_if_supervised

ATTACH_TIMEOUT_S = 30.0
REPORT_INTERVAL_S = 1.0
_STATS = "update_scheduler_stats", ["scheduler_stats"]


class VllmAdapter(Adapter):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._state: Any = None
        # vLLM's `AsyncLLM`.
        self._llm: Any = None
        self._version: str | None = None
        self._patcher = Patcher(self._on_hook_error)
        self._loads = LoadReporter(engine)
        self._sequences: SequenceTracker | None = None
        self._receiver: UpdateReceiver | None = None
        self._offsets = transport.ClockOffsets()
        self._watches: list[FaultWatch | ScalingWatch] = []
        self._server: Server | None = None
        self._stop_requested = False
        self._attached_cores = 0
        self._stats_show_steps = self._can_hook_stats = False
        self._changes = ChangeReporter(engine)
        self._reported_at = 0.0
        self._notifying: set[asyncio.Task[None]] = set()

    async def attach(self, app: Any) -> bool:
        if "vllm" not in sys.modules:
            return False
        show_warnings()
        self._state = getattr(app, "state", None)
        self._llm = getattr(self._state, "engine_client", None)
        if self._llm is None:
            return False
        refuse_if_supervised()
        await asyncio.to_thread(admin_process.close_all)
        self._version = getattr(sys.modules["vllm"], "__version__", None)
        try:
            self._server = find_server(self._state, self._llm)
            self._hook_lifecycle()
            await self._hook()
        except Exception as error:
            self._on_hook_error(type(self._llm).__name__, error)
        try:
            self.poll()
        except Exception as error:
            self.engine.hook_failed(error)
        return True

    def poll(self) -> None:
        if (now := time.monotonic()) - self._reported_at >= REPORT_INTERVAL_S:
            self._reported_at = now
            self._report_each_second()
        if (models := getattr(self._state, "openai_serving_models", None)) is not None:
            served = [base.name for base in getattr(models, "base_model_paths", ())]
            self.engine.set_models(served, sorted(getattr(models, "lora_requests", ())))
        for watch in self._watches:
            watch.poll()
        if not getattr(self._llm, "is_running", True):
            self._on_engine_gone(None)

    def server(self) -> Server | None:
        return self._server

    async def _hook(self) -> None:
        engine, llm, patcher = self.engine, self._llm, self._patcher
        engine.describe("vllm", version=self._version)
        describe(engine, llm)
        if getattr(llm.vllm_config, "kv_transfer_config", None) is not None:
            engine._release_prefills(self._release_prefill)
        engine.set_advice(advice_for(llm.vllm_config))
        faults = FaultWatch(engine, llm.engine_core)
        self._watches.append(faults)
        if getattr(llm.vllm_config.parallel_config, "enable_elastic_ep", False):
            self._watches.append(ScalingWatch(engine, llm, patcher, self._on_scaled))
        shared = is_shared(llm)
        count_ahead = self._loads.count_requests if shared else None
        sequences = self._sequences = SequenceTracker(engine, llm, patcher, count_ahead)
        if not sequences.working:
            self._fall_back_to_wire()
            return
        hook_prompts(engine, llm, patcher, lambda: sequences.working)
        reads_stats = patcher.has_fields(fields.STATS) and patcher.has(
            llm.output_processor, *_STATS
        )
        self._can_hook_stats = reads_stats
        # With several API servers, each step's stats go to only one of them.
        self._stats_show_steps = reads_stats and bool(llm.log_stats) and not shared
        failure_reason = await self._attach_scheduler(faults)
        self._use_scheduler(failure_reason)
        if sequences.working and (failure_reason is None or self._stats_show_steps) and not shared:
            self._loads.report(CoreLoad(0, 0, 0.0), durations=())  # nothing has been sent yet

    def _hook_lifecycle(self) -> None:
        engine, llm, wrap = self.engine, self._llm, self._patcher.wrap
        wrap(llm.output_processor, "propagate_error", before=self._on_engine_gone)
        loop = asyncio.get_running_loop()
        wrap(
            llm,
            "shutdown",
            before=self._on_stop_requested,
            after=lambda *_, **__: call_on(loop, self._fail_unfinished),
        )
        for name in ("sleep", "pause_generation"):
            wrap(llm, name, after=lambda *_, **__: engine.asleep())
        wrap(llm, "resume_generation", after=lambda *_, **__: engine.awake())
        wrap(llm, "wake_up", after=self._on_wake)
        hook_background_responses(self._state, self._patcher)

    async def _attach_scheduler(self, faults: FaultWatch) -> str | None:
        """Returns why it could not be done, if so."""
        client = self._llm.engine_core
        if not self.engine.hooks_enabled:
            return "INFERPULSE_ENGINE_HOOKS is not set"
        if not transport.is_installed(client):
            return "the plugin did not load: is inferpulse missing from VLLM_PLUGINS?"
        engine = self.engine
        handlers: dict[str, Handler] = {
            "broken": lambda rank, at, target: self._on_scheduler_broken(target),
            "fault": lambda rank, at, found: faults.note_cause(msgspec.convert(found, Diagnosis)),
        }
        self._receiver = UpdateReceiver(engine, self._loads, engine.died, handlers)
        transport.receive_with(client, self._receive)
        return await self._attach_cores()

    async def _attach_cores(self) -> str | None:
        """Asking one again changes nothing."""
        client = self._llm.engine_core
        try:
            async with asyncio.timeout(ATTACH_TIMEOUT_S):
                replies = await transport.call_every_core(
                    client, transport.ATTACH_METHOD, client.client_index, transport.PROTOCOL
                )
        except TimeoutError:
            return f"the engine core did not answer in {ATTACH_TIMEOUT_S:.0f} s"
        except (AttributeError, TypeError):  # in this process; the engine core's come as text
            self._patcher.note_missing(f"{type(client).__name__}.call_utility_all_async")
            return f"vLLM {self._version} has no way that we know to call its engine cores"
        except Exception:
            self._patcher.note_missing(f"EngineCore.{transport.ATTACH_METHOD}")
            return (
                "an engine core could not attach the plugin: each host needs inferpulse "
                "installed, and INFERPULSE_ENGINE_HOOKS=1"
            )
        if any(reply["protocol"] != transport.PROTOCOL for reply in replies):
            self._patcher.note_missing("inferpulse protocol")
            return "the engine core runs another version of inferpulse"
        for reply in replies[self._attached_cores :]:
            self._patcher.note_missing(*reply["missing"])
            self.engine.describe(block_size=reply["block_size"])
            report_startup(self.engine, reply["startup"])
        self._attached_cores = len(replies)
        for reply in replies:
            if reply["logs_steps"] and self._receiver is not None:
                self._receiver.log_steps(reply["rank"], with_cache=reply["logs_cache"])
        if any(reply["working"] and not reply["logs_steps"] for reply in replies):
            message = "delays in the engine are unexplained, and GPU time is unknown"
            self.engine.fall_back("step_log", f"{message}: {self._unsupported_message()} for that")
        return None if all(reply["working"] for reply in replies) else self._unsupported_message()

    def _unsupported_message(self) -> str:
        return f"the scheduler of vLLM {self._version} cannot be hooked"

    async def _on_scaled(self) -> None:
        """A new engine core reports no steps until it is asked to, and would look stalled."""
        try:
            describe_capacity(self.engine, self._llm)
            live = self._sequences is not None and self._sequences.scheduler_reports
            if live and (failure_reason := await self._attach_cores()):
                self._use_scheduler(failure_reason)
            parallel = self._llm.vllm_config.parallel_config
            if not parallel.data_parallel_external_lb:  # else its one engine core stays
                self._loads.keep_only(range(len(self._llm.engine_core.core_engines)))
        except Exception as error:
            self._on_hook_error("commit_elastic_ep", error)

    def _use_scheduler(self, failure_reason: str | None) -> None:
        if (sequences := self._sequences) is None or not sequences.working:
            return
        live = failure_reason is None
        sequences.use_scheduler_reports(live)
        self.engine.set_hooks(
            "scheduler" if live else "api",
            every_step=live or self._stats_show_steps,
            has_work=lambda: sequences.any_waiting_on_engine(self._loads.count_blocked()),
            is_busy=self._is_busy,
        )
        if live and self._receiver is not None:
            self._receiver.follow(sequences.bindings)
        elif not live:
            self._stop_following()
            if self._can_hook_stats:  # only now, since the hook costs each step
                self._can_hook_stats = False
                self._patcher.wrap(self._llm.output_processor, *_STATS, before=self._on_stats)
            message = (
                f"queue, prefill and cache events arrive with the first token: {failure_reason}"
            )
            self.engine.fall_back("scheduler_hooks", message)

    def _fall_back_to_wire(self) -> None:
        if self._sequences is not None:
            self._sequences.stop()
        self._stop_following()
        self.engine.set_hooks(None, is_busy=self._is_busy)
        message = f"vLLM {self._version} cannot be hooked, so events come from the wire only"
        self.engine.fall_back("engine_hooks", message)

    def _release_prefill(self, request_id: str, params: dict[str, Any]) -> None:
        """As vLLM does for a request that it refuses itself."""

        async def notify() -> None:
            try:
                await self._llm.notify_kv_transfer_request_rejected(request_id, params)
            except Exception as error:
                if getattr(self._llm, "is_running", True):
                    self.engine.hook_failed(error)

        self._notifying.add(task := asyncio.create_task(notify(), context=contextvars.Context()))
        task.add_done_callback(self._notifying.discard)

    def _is_busy(self) -> bool:
        """Whether stopping it now would lose work, whoever asked for that work."""
        count_unfinished = getattr(self._llm, "get_num_unfinished_requests", int)
        hooked = self._sequences is not None and self._sequences.working  # else loads are stale
        busy = count_unfinished() > 0 or (hooked and self._loads.any_transferring())
        return busy and getattr(self._llm, "is_running", True)

    def _report_each_second(self) -> None:
        unknown = [
            name
            for part in (self._sequences, self._receiver)
            if part
            for name in part.unknown.copy()
        ]
        self._changes.report(self._patcher.missing, unknown, self._version)

    def _stop_following(self) -> None:
        if self._receiver is not None:
            self._receiver.stop_following()

    def _receive(self, message: Any) -> bool:
        """Returns whether all of it was ours. Never raises: that would kill the engine."""
        update = None
        try:
            if (update := transport.take_update(message)) is not None and self._receiver:
                offset = self._offsets.measure(message.engine_index, message.timestamp)
                self._receiver.receive(message.engine_index, update, offset)
        except Exception as error:
            self.engine.hook_failed(error)
            self._on_scheduler_broken("EngineCoreOutputs")
        return update is not None and not message.outputs

    def _on_hook_error(self, target: str, error: Exception) -> None:
        """A hook found other data than it expects. Half a timeline would mislead, so stop."""
        self.engine.hook_failed(error)
        self._patcher.note_missing(target)
        self._fall_back_to_wire()

    def _on_scheduler_broken(self, target: str) -> None:
        self._patcher.note_missing(target)
        self._use_scheduler(f"the hook on {target} failed")

    def _on_wake(self, awake: bool | None, *_: Any, **__: Any) -> None:
        # A partial wake returns false; older versions return nothing.
        if awake is False:
            self.engine.asleep()
        else:
            self.engine.awake()

    def _on_stats(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        stats = scheduler_stats
        if self._sequences is None or not self._sequences.replays_scheduling:
            return
        if stats is None:
            self._loads.report(None)
        elif len(self._llm.engine_core.core_engines) > 1:  # they do not say whose they are
            self._loads.report(None, durations=None if stats.num_running_reqs else ())
        else:
            waiting = stats.num_waiting_reqs + getattr(stats, "num_skipped_waiting_reqs", 0)
            # Blocks that outlast their requests are the only sign of a transfer here.
            has_connector = self._llm.vllm_config.kv_transfer_config is not None
            held = has_connector and self._stats_show_steps and stats.kv_cache_usage > 0
            load = CoreLoad(stats.num_running_reqs, waiting, stats.kv_cache_usage, 0, held)
            self._loads.report(load)

    def _on_stop_requested(self, *_: Any, **__: Any) -> None:
        self._stop_requested |= getattr(self._llm, "is_running", True)

    def _fail_unfinished(self) -> None:
        """vLLM leaves a stream that has outlasted its engine open, and then waits for it."""
        from vllm.v1.engine.exceptions import EngineDeadError

        self._llm.output_processor.propagate_error(EngineDeadError())

    def _on_engine_gone(self, error: BaseException | None, *_: Any, **__: Any) -> None:
        # vLLM raises the same error when the engine is stopped or retired on purpose.
        resources = getattr(self._llm.engine_core, "resources", None)
        # Ctrl-C reaches the engine core too, which may be gone before it is asked to stop.
        interrupted = self._server is not None and self._server.uvicorn.should_exit
        on_purpose = self._stop_requested or getattr(resources, "stop_requested", False)
        if not (on_purpose or interrupted or is_retired(self._llm)):
            self.engine.exited(None if type(error).__name__ == "EngineDeadError" else error)
