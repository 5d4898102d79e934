"""Attaches a node to the vLLM engine behind it, as deeply as this version of vLLM allows."""

import asyncio
import sys
from typing import Any

from inferpulse.devices.diagnosis import diagnose
from inferpulse.engines.patching import Patcher
from inferpulse.engines.vllm import transport
from inferpulse.engines.vllm.assignment import assigned_devices
from inferpulse.engines.vllm.core_facts import CoreFacts
from inferpulse.engines.vllm.prompts import hook_prompts
from inferpulse.engines.vllm.sequences import Sequences
from inferpulse.engines.vllm.startup_incident import publish_startup
from inferpulse.events.kinds.event_system import (
    EventSchemaIncompatibility,
    UnknownNativeEventReceived,
)
from inferpulse.events.kinds.kv_cache import CacheEviction
from inferpulse.events.kinds.resource import CpuFallbackActivated, DeviceSelected
from inferpulse.events.text import clean_text
from inferpulse.node.engine import Load
from inferpulse.runtime import Runtime

ATTACH_TIMEOUT_S = 30.0
_STAGES_BY_ROLE = {"kv_producer": ["prefill"], "kv_consumer": ["decode"]}


async def attach(runtime: Runtime, app_state: Any) -> None:
    adapter = Adapter(runtime, app_state)
    try:
        await adapter.attach()
    except Exception as error:
        adapter.on_error(type(app_state.engine_client).__name__, error)
    adapter.report()
    with runtime.errors.guard("vllm_hook"):
        adapter.poll(runtime.clock.monotonic())
    runtime.on_tick.append(adapter.poll)
    runtime.on_second.append(adapter.report)


class Adapter:
    def __init__(self, runtime: Runtime, app_state: Any) -> None:
        self._runtime = runtime
        self._state = runtime.node.engine
        self._engine = app_state.engine_client
        self._models = getattr(app_state, "openai_serving_models", None)
        self._patcher = Patcher(self.on_error)
        self._version = clean_text(getattr(sys.modules["vllm"], "__version__", None))
        self._sequences: Sequences | None = None
        self._core: CoreFacts | None = None
        self._stats_show_steps = False
        self._reported: set[str] = set()
        self._evictions_reported = 0

    async def attach(self) -> None:
        runtime, engine, patcher = self._runtime, self._engine, self._patcher
        runtime.describe_engine(name="vllm", version=self._version)
        self._describe()
        self._hook_lifecycle()
        sequences = self._sequences = Sequences(runtime, engine, patcher)
        if not sequences.working:
            self._fall_back_to_wire()
            return
        hook_prompts(engine, patcher, lambda: sequences.working)
        self._state.has_work = sequences.any_waiting_on_engine
        runtime.requests.context.engine_seen = True
        stats = ["scheduler_stats"]
        hooked = patcher.wrap(
            engine.output_processor, "update_scheduler_stats", stats, before=self._on_stats
        )
        # With several API servers, each step's stats go to only one of them.
        self._stats_show_steps = hooked and bool(engine.log_stats) and not self._state.shared
        self._use_scheduler(await self._attach_scheduler(sequences))
        if self._state.reports_steps and not self._state.shared:
            self._state.step(Load(0, 0, 0.0), steps=0)  # nothing has been sent to it yet

    def on_error(self, target: str, error: Exception) -> None:
        """A hook found other data than it expects. Half a timeline would mislead, so stop."""
        self._runtime.errors.note("vllm_hook", error)
        self._patcher.missing.append(target)
        self._fall_back_to_wire()

    def poll(self, now: float) -> None:
        if self._models is not None:
            served = [base.name for base in getattr(self._models, "base_model_paths", ())]
            adapters = sorted(getattr(self._models, "lora_requests", ()))
            self._state.set_models(_clean_names(served), _clean_names(adapters))
        if not getattr(self._engine, "is_running", True):
            self._on_engine_gone(None)

    def report(self) -> None:
        """The kinds that appear at most once a second."""
        bus = self._runtime.bus
        if targets := self._not_yet_reported(self._patcher.missing):
            self._patcher.missing.clear()
            bus.publish(EventSchemaIncompatibility(targets, self._version), "engine")
        if self._sequences and (names := self._not_yet_reported(self._sequences.unknown)):
            bus.publish(UnknownNativeEventReceived(names), "engine")
        if self._core and (blocks := self._core.evicted_blocks - self._evictions_reported):
            self._evictions_reported += blocks
            bus.publish(CacheEviction(blocks), "engine")

    def _not_yet_reported(self, names: Any) -> list[str]:
        fresh = sorted(set(names) - self._reported)
        self._reported.update(fresh)
        return fresh

    def _describe(self) -> None:
        from vllm.platforms import current_platform

        runtime, config = self._runtime, self._engine.vllm_config
        cache, scheduler = config.cache_config, config.scheduler_config
        client = self._engine.engine_core
        engines = len(getattr(client, "core_engines", ())) or 1
        self._state.shared = getattr(client, "client_count", 1) > 1
        kv_tokens = getattr(cache, "kv_cache_size_tokens", None)
        slots = getattr(scheduler, "max_num_active_seqs", None) or scheduler.max_num_seqs
        runtime.describe_engine(
            context_tokens=config.model_config.max_model_len,
            block_size=cache.block_size,
            kv_capacity_tokens=kv_tokens * engines if kv_tokens else None,
            batch_slots=slots * engines,
        )
        role = getattr(getattr(config, "kv_transfer_config", None), "kv_role", None)
        generates = getattr(config.model_config, "runner_type", "generate") == "generate"
        stages = (
            _STAGES_BY_ROLE.get(role or "", ["prefill", "decode"]) if generates else ["prefill"]
        )
        ranks = config.parallel_config.pipeline_parallel_size
        self._state.stages = stages + [f"pipeline_rank_{n}" for n in range(ranks) if ranks > 1]
        # vLLM refuses past this limit only after a stream's 200; taken over, it is a real 429.
        if limit := getattr(scheduler, "max_num_queued_reqs", None):
            admission = runtime.node.admission
            admission.limit = min(limit, admission.limit or limit)
        if getattr(type(current_platform), "is_inferpulse_fallback", False):
            runtime.bus.publish(CpuFallbackActivated(), "engine")
        runtime.hardware.assigned = assigned_devices(config, on_cpu=current_platform.is_cpu())
        if current_platform.is_cpu():
            runtime.bus.publish(DeviceSelected("cpu"), "engine")

    def _hook_lifecycle(self) -> None:
        engine, wrap = self._engine, self._patcher.wrap
        wrap(engine.output_processor, "propagate_error", before=self._on_engine_gone)
        for name in ("sleep", "pause_generation"):
            wrap(engine, name, after=lambda *_, **__: self._state.set_asleep(True))
        wrap(engine, "resume_generation", after=lambda *_, **__: self._state.set_asleep(False))
        # A partial wake returns false; older versions return nothing.
        wrap(
            engine, "wake_up", after=lambda awake, *_, **__: self._state.set_asleep(awake is False)
        )

    async def _attach_scheduler(self, sequences: Sequences) -> str | None:
        """Returns why it could not be done, if so."""
        client = self._engine.engine_core
        if not self._runtime.config.engine_hooks:
            return "INFERPULSE_ENGINE_HOOKS is not set"
        if not getattr(client, transport.UNPACKS, False):
            return "the plugin did not load: is inferpulse missing from VLLM_PLUGINS?"
        self._core = CoreFacts(self._runtime, sequences, self._on_scheduler_broken)
        setattr(client, transport.RECEIVER, self._core.receive)
        try:
            async with asyncio.timeout(ATTACH_TIMEOUT_S):
                replies = await client.call_utility_all_async(
                    transport.ATTACH_METHOD, client.client_index, transport.PROTOCOL
                )
        except Exception:
            self._patcher.missing.append(f"EngineCore.{transport.ATTACH_METHOD}")
            return "the engine core does not have the plugin, or could not attach it"
        if any(reply["protocol"] != transport.PROTOCOL for reply in replies):
            self._patcher.missing.append("inferpulse protocol")
            return "the engine core runs another version of inferpulse"
        for reply in replies:
            self._patcher.missing.extend(reply["missing"])
            publish_startup(self._runtime, reply["startup"])
        return None if all(reply["working"] for reply in replies) else "hook targets are missing"

    def _use_scheduler(self, obstacle: str | None) -> None:
        if self._sequences is None or not self._sequences.working:
            return
        live = obstacle is None
        self._sequences.scheduler_reports = self._runtime.requests.context.sees_scheduling = live
        self._state.reports_steps = live or self._stats_show_steps
        self._state.facts.hooks = "scheduler" if live else "api"
        if not live:
            message = f"queue, prefill and cache events arrive with the first token: {obstacle}"
            self._runtime.notices.fallback("scheduler_hooks", message, "engine")

    def _on_scheduler_broken(self, target: str) -> None:
        self._patcher.missing.append(target)
        self._use_scheduler(f"the hook on {target} failed")

    def _fall_back_to_wire(self) -> None:
        if self._sequences is not None:
            self._sequences.working = False
        self._state.reports_steps, self._state.facts.hooks = False, None
        self._runtime.requests.context.engine_seen = False
        message = f"vLLM {self._version} cannot be hooked, so events come from the wire only"
        self._runtime.notices.fallback("engine_hooks", message, "engine")

    def _on_stats(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if self._state.facts.hooks != "api":
            return
        load, stats = Load(), scheduler_stats
        if stats is not None and len(self._engine.engine_core.core_engines) == 1:
            waiting = stats.num_waiting_reqs + getattr(stats, "num_skipped_waiting_reqs", 0)
            load = Load(stats.num_running_reqs, waiting, stats.kv_cache_usage)
        self._state.step(load)

    def _on_engine_gone(self, error: BaseException | None, *_: Any, **__: Any) -> None:
        # vLLM raises the same error when it is stopped on purpose. And a signal to the whole
        # process group stops the engine core by itself, once its work is done.
        resources = getattr(self._engine.engine_core, "resources", None)
        node = self._runtime.node
        if getattr(resources, "stop_requested", False) or node.health.status == "stopped":
            return
        if not node.drain.stopping or self._state.has_work():
            own_fault = error is not None and type(error).__name__ != "EngineDeadError"
            self._runtime.failures.engine_died(diagnose(error if own_fault else None))


def _clean_names(names: list[str]) -> list[str]:
    return [text for name in names if (text := clean_text(name))]
