"""Leaves an incident when the engine fails to start, since no middleware will ever exist."""

from typing import Any

from inferpulse.config import Config
from inferpulse.devices.diagnosis import Diagnosis
from inferpulse.engines.vllm.assignment import assigned_devices
from inferpulse.events.catalogue import KINDS
from inferpulse.events.clock import Clock
from inferpulse.runtime import Runtime

READING_WAIT_S = 2.0

# (kind, data, Unix time)
StartupEvent = tuple[str, dict[str, Any], float]


def publish_startup(runtime: Runtime, events: list[StartupEvent]) -> None:
    bus = runtime.bus
    for name, data, unix_time in events:
        if name in KINDS:
            bus.publish_data(KINDS[name], data, "engine", at=unix_time - bus.unix_time(0))


def record_failed_start(events: list[StartupEvent], diagnosis: Diagnosis, vllm_config: Any) -> None:
    """The last of `events` is the failure."""
    runtime = Runtime(Config(), Clock())
    hardware = runtime.hardware
    if vllm_config is not None:
        on_cpu = vllm_config.device_config.device_type == "cpu"
        hardware.assigned = assigned_devices(vllm_config, on_cpu=on_cpu)
    hardware.host.read_pressure()
    runtime.watch_hardware()
    hardware.gpus.first_round.wait(READING_WAIT_S)
    runtime.describe_engine(name="vllm")
    with runtime.bus.lock:
        publish_startup(runtime, events[:-1])
        if diagnosis.cause == "out_of_memory":
            runtime.failures.out_of_memory(diagnosis, "engine")
        publish_startup(runtime, events[-1:])
    hardware.stop()
    runtime.flush(READING_WAIT_S)
