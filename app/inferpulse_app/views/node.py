"""A node's state in a few lines."""

from collections.abc import Iterator

from rich.text import Text

from inferpulse.companion.store.incident_summary import format_bytes
from inferpulse.schema.codes import OUTCOMES
from inferpulse_app.records.schema import Attainment, Device, Reading, State
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, labelled, line
from inferpulse_app.views.overview import misses_text

_SIGNALS = {
    "scheduler": "by the scheduler",
    "first_tokens": "by first-token times",
    "lost": "with no signal, so all are let in",
}
_TENANTS_SHOWN = 4
_HOOKS = {"scheduler": "scheduler hooks", "api": "API hooks only"}
_FRONT_ENDS = {"rust": "Rust front end", "unseen": "the engine alone"}


def status_with_reasons(status: str, reasons: list[str]) -> list[Part]:
    further = [reason for reason in reasons if reason != status]
    return [values.styled_status(status), f" ({', '.join(further)})" if further else ""]


def state_lines(state: State) -> Iterator[Text]:
    engine, capacity, cache = state.engine, state.capacity, state.cache
    if engine.name or engine.models:
        facts = [" ".join(filter(None, (engine.name, engine.version))), *engine.models[:3]]
        facts.append(_FRONT_ENDS.get(engine.front_end or "", ""))
        facts += [_HOOKS.get(engine.hooks or "", ""), "on the CPU" if engine.cpu_fallback else ""]
        yield labelled("Engine", ", ".join(filter(None, facts)))
    if len(state.workers) > 1:
        hung = sum(worker.hung for worker in state.workers)
        yield labelled(
            "Workers", str(len(state.workers)), (f", {hung} hung" if hung else "", "red")
        )
    limit = f" (limit {capacity.max_concurrent})" if capacity.max_concurrent else ""
    queued = f", {capacity.queued} queued for admission" if capacity.queued else ""
    scarcest = f" ({capacity.limited_by})" if capacity.limited_by and capacity.headroom != 1 else ""
    yield labelled(
        "Load",
        f"{values.count(state.in_flight)} in flight{limit}{queued}, ",
        f"{values.count(engine.running)} running, {values.count(engine.waiting)} waiting, ",
        f"headroom {values.percent(capacity.headroom)}{scarcest}",
        "" if capacity.load is None else f", {values.percent(capacity.load)} of on-target capacity",
    )
    pressure = (" (under pressure)" if cache.under_pressure else "", "yellow")
    preemptions = f", preemptions {values.count(cache.preemptions)}"
    yield labelled("KV cache", f"{values.percent(cache.usage_ratio)} used", pressure, preemptions)
    totals: list[Part] = [f"{values.count(state.totals.get('received'))} received"]
    for outcome in OUTCOMES:
        if number := state.totals.get(outcome):
            totals += [
                ", ",
                (f"{number:,} {outcome.replace('_', ' ')}", values.styled_status(outcome)[1]),
            ]
    yield labelled("Requests", *totals)
    yield from _admission_lines(state)
    for device in state.devices:
        yield labelled(f"GPU {values.count(device.index)}", device_text(device))
        if device.sm_activity_ratio is not None:
            yield labelled("", _activity_text(device))
    if state.host.memory_total_bytes is not None:
        used = values.memory(state.host.memory_used_bytes, state.host.memory_total_bytes)
        yield labelled("Host", f"{used} memory used")
    for problem in problems(state):
        yield labelled("Warning", (problem, "yellow"))


def _admission_lines(state: State) -> Iterator[Text]:
    admission, targets = state.admission, state.targets
    if admission.mode == "adaptive":
        kept = f", {admission.reserved_slots} slots kept free" if admission.reserved_slots else ""
        error = f", predictions off by {values.percent(admission.prediction_error_ratio)}"
        yield labelled(
            "Admission", f"adaptive {_SIGNALS.get(admission.signal or '', '')}{kept}{error}"
        )
    if targets.attainment_ratio is None:
        return
    yield labelled(
        "Targets", _attainment_text(targets, f" in the last {values.age(targets.window_s)}")
    )
    for one in sorted(targets.tenants, key=lambda one: -one.missed)[:_TENANTS_SHOWN]:
        yield labelled("", f"{one.tenant}: {_attainment_text(one)}")


def _attainment_text(one: Attainment, when: str = "") -> str:
    share = f"{values.percent(one.attainment_ratio)} of {one.met + one.missed:,} met{when}"
    missed = f"; missed: {misses_text(one)}" if one.misses else ""
    return f"{share}, goodput {one.goodput_requests_per_s or 0:.1f}/s{missed}"


def device_text(device: Device) -> Text:
    xids = "".join(f", Xid {number} x{times}" for number, times in device.xids.items())
    status = status_with_reasons(device.status or "unknown", device.reasons)
    return line(*status, f", {reading_text(device)}{xids}, {device.name or device.id}")


def reading_text(reading: Reading) -> str:
    notes = ["the host's memory"] if reading.memory_source == "host" else []
    if reading.memory_neighbour_bytes:
        notes.append(f"{format_bytes(reading.memory_neighbour_bytes)} held by neighbours")
    whose = f" ({', '.join(notes)})" if notes else ""
    return (
        f"{values.memory(reading.memory_used_bytes, reading.memory_total_bytes)}{whose}, "
        f"{values.percent(reading.utilization_ratio)} busy, {values.count(reading.power_watts)} W, "
        f"{values.count(reading.temperature_celsius)} C"
    )


def _activity_text(device: Device) -> str:
    workload = f"{device.workload.replace('_', ' ')}: " if device.workload else ""
    return (
        f"{workload}SM {values.percent(device.sm_activity_ratio)}, "
        f"tensor {values.percent(device.tensor_activity_ratio)}, "
        f"memory bandwidth {values.percent(device.memory_bandwidth_ratio)}"
    )


def problems(state: State, *, with_hints: bool = False) -> Iterator[str]:
    """A hint of an untracked route is a problem only while nothing at all is tracked."""
    is_empty = not (state.in_flight or any(state.totals.values()))
    yield from (f"the check {name} fails" for name in state.node.failed_checks)
    for key, message in state.node.warnings.items():
        if key.startswith("untracked:") and not (with_hints or is_empty):
            continue
        if key != "previous_incident" or not state.incidents:  # which have a line of their own
            yield message or key
    yield from (f"the {name} exporter is failing" for name, up in state.exporters.items() if not up)
    if errors := state.events.internal_errors:
        yield f"inferpulse had errors of its own in {', '.join(errors)}; see the server's log"


def incident_line(state: State) -> Iterator[Text]:
    for latest in state.incidents[:1]:
        ago = f"{values.age(state.time - latest.time)} ago: "
        yield labelled("Incident", (ago, "bold"), latest.summary)
