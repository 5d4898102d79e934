"""Attaches a node to the SGLang server behind it, as deeply as this version of SGLang allows."""

import asyncio
import sys
import time
from typing import Any

from inferpulse.engines import Adapter, Engine, Server, channel
from inferpulse.engines.background import hook_background_responses
from inferpulse.engines.changes import ChangeReporter
from inferpulse.engines.patching import Patcher
from inferpulse.engines.plugins import show_warnings
from inferpulse.engines.schedulers import Schedulers
from inferpulse.engines.sglang import description, fields
from inferpulse.engines.sglang.ids import run_id
from inferpulse.engines.sglang.prompts import hook_prompts
from inferpulse.engines.sglang.sequences import SequenceTracker, fits
from inferpulse.engines.sglang.server import ServerControl
from inferpulse.engines.startup import report_startup

REPORT_INTERVAL_S = 1.0


class SglangAdapter(Adapter):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        # SGLang's `TokenizerManager`.
        self._manager: Any = None
        self._version: str | None = None
        self._patcher = Patcher(self._on_hook_error)
        self._changes = ChangeReporter(engine)
        self._control: ServerControl | None = None
        self._sequences: SequenceTracker | None = None
        self._schedulers: Schedulers | None = None
        self._is_asleep = self._has_been_up = self._warm_up_failed = False
        self._reported_at = 0.0

    async def attach(self, app: Any) -> bool:
        if "sglang" not in sys.modules:
            return False
        state = getattr(app, "state", None)
        chat = getattr(state, "openai_serving_chat", None)
        self._manager = getattr(chat, "tokenizer_manager", None)
        if self._manager is None:
            return False
        show_warnings()
        self._version = getattr(sys.modules["sglang"], "__version__", None)
        self.engine.describe("sglang", version=self._version)
        try:
            await self._hook(state)
        except Exception as error:
            self._on_hook_error(type(self._manager).__name__, error)
        try:
            self.poll()
        except Exception as error:
            self.engine.hook_failed(error)
        return True

    def poll(self) -> None:
        engine, manager, schedulers = self.engine, self._manager, self._schedulers
        if (now := time.monotonic()) - self._reported_at >= REPORT_INTERVAL_S:
            self._reported_at = now
            parts = self._sequences, schedulers.receiver if schedulers else None
            unknown = [name for part in parts if part for name in part.unknown.copy()]
            self._changes.report(self._patcher.missing, unknown, self._version)
        registry = getattr(manager, "lora_registry", None)
        adapters = sorted(registry.get_all_adapters()) if registry is not None else []
        engine.set_models([manager.served_model_name], adapters)
        self._has_warmed_up()
        asleep = bool(manager.is_pause or (schedulers is not None and schedulers.any_released))
        if asleep != self._is_asleep:
            self._is_asleep = asleep
            (engine.asleep if asleep else engine.awake)()

    def server(self) -> Server | None:
        return None if self._control is None else self._control.server()

    async def _hook(self, state: Any) -> None:
        engine, manager, patcher = self.engine, self._manager, self._patcher
        # SGLang kills itself if its warm-up request is refused.
        engine.warming_up(until=self._has_warmed_up)
        if (http_server := sys.modules.get("sglang.srt.entrypoints.http_server")) is not None:
            patcher.wrap(http_server, "kill_process_tree", before=self._before_kill)
        if not patcher.has_set(manager, fields.MANAGER):
            return self._fall_back_to_wire(f"SGLang {self._version} cannot be hooked")
        control = self._control = ServerControl(engine, manager, self._is_busy)
        control.take_signals()
        description.describe(engine, manager)
        hook_background_responses(state, patcher)
        if not engine.hooks_enabled:
            return self._fall_back_to_wire("INFERPULSE_ENGINE_HOOKS is not set")
        subscriptions = await asyncio.to_thread(channel.subscribe, run_id())
        hellos = [subscription.hello for subscription in subscriptions]
        schedulers = Schedulers(engine, subscriptions, self._on_broken, control.on_engine_gone)
        self._schedulers = schedulers
        schedulers.start_reading()
        description.describe_schedulers(engine, hellos)
        for hello in hellos:
            patcher.note_missing(*hello.missing)
            if hello.reports_steps:
                report_startup(engine, hello.startup)
        if problem := self._problem_with(hellos):
            return self._fall_back_to_wire(problem)
        sequences = SequenceTracker(engine, manager, patcher, description.priority_sign())
        self._sequences = sequences
        is_shared = manager.tokenizer_ipc_name is not None
        schedulers.follow(sequences.bindings, sequences.handlers, is_shared=is_shared)
        sequences.start(schedulers.catch_up, schedulers.loads.count_requests if is_shared else None)
        handlers = [one for one in state._state.values() if hasattr(one, "_validate_request")]
        hook_prompts(manager, handlers, patcher, lambda: sequences.working)
        return engine.set_hooks(
            "scheduler", every_step=True, has_work=self._has_work, is_busy=self._is_busy
        )

    def _has_warmed_up(self) -> bool:
        """A disaggregated node whose warm-up fails stays up, and calls itself `UnHealthy`. Later
        that status means only that one probe was slow."""
        status: str = self._manager.server_status.name
        if status == "Up" and not self._has_been_up:
            self._has_been_up = True
            self.engine.recovered()
        elif status not in ("Up", "Starting") and not (self._has_been_up or self._warm_up_failed):
            self._warm_up_failed = True
            self.engine.faulted()
            self.engine.report("backend_initialization_failed", cause="unknown")
        return status != "Starting"

    def _before_kill(self, pid: int, include_parent: bool = True, *_: Any, **__: Any) -> None:
        """Any other node whose warm-up fails kills itself."""
        if include_parent and self._manager.server_status.name == "Starting":
            self.engine.failed_to_start(sys.exception())

    def _problem_with(self, hellos: list[channel.Hello]) -> str | None:
        from sglang.srt.runtime_context import get_parallel

        reporting = sum(hello.reports_steps for hello in hellos)
        if not hellos:
            return "no scheduler has the plugin: is inferpulse missing from SGLANG_PLUGINS?"
        if any(hello.protocol != channel.PROTOCOL for hello in hellos):
            return "the scheduler runs another version of inferpulse"
        if not fits(self._patcher, self._manager) or (not reporting and self._patcher.missing):
            return f"SGLang {self._version} cannot be hooked"
        if reporting != get_parallel().num_dp_ranks:
            return "some data-parallel ranks run on other hosts"
        return None

    def _has_work(self) -> bool:
        if self._schedulers is None or not self._is_busy():
            return False
        states = list(self._manager.rid_to_state.values())
        return sum(state.dispatched for state in states) > self._schedulers.loads.count_blocked()

    def _is_busy(self) -> bool:
        """Whether stopping it now would lose work, whoever asked for that work."""
        is_gone = self._control is not None and self._control.is_gone
        return bool(getattr(self._manager, "rid_to_state", None)) and not is_gone

    def _fall_back_to_wire(self, why: str) -> None:
        if self._sequences is not None:
            self._sequences.stop()
        if self._schedulers is not None:
            self._schedulers.stop_following()
        self.engine.set_hooks(None, is_busy=self._is_busy)
        self.engine.fall_back("engine_hooks", f"events come from the wire only: {why}")

    def _on_hook_error(self, target: str, error: Exception) -> None:
        """A hook found other data than it expects. Half a timeline would mislead, so stop."""
        self.engine.hook_failed(error)
        self._on_broken(target)

    def _on_broken(self, target: str) -> None:
        self._patcher.note_missing(target)
        self._fall_back_to_wire(f"the hook on {target} failed")
