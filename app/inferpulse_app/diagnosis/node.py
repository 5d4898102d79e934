"""What a running node says of itself."""

from collections.abc import Iterator

from inferpulse import __version__
from inferpulse_app.diagnosis.finding import Finding
from inferpulse_app.records.schema import READY, State
from inferpulse_app.views import values
from inferpulse_app.views.lines import line
from inferpulse_app.views.node import device_text, problems, status_with_reasons

_HOOKS = {
    "scheduler": "hooks are attached in the API server and the scheduler",
    "api": "hooks are attached in the API server only",
}
_FRONT_ENDS = {
    "rust": "it stands before the Rust front end",
    "unseen": "it watches the engine alone, so there are no tenants, admission or drain",
}


def check_node(label: str, state: State) -> Iterator[Finding]:
    node, engine = state.node, state.engine
    status = line(*status_with_reasons(node.status, node.reasons)).plain
    detail = f"{label} is {status}, up {values.age(node.uptime_s)}"
    detail += f", and is named {node.name}" if node.name else ""
    if node.status == "accepting":
        yield Finding("node", "ok", detail)
    else:
        passing = node.status in (*READY, "starting", "draining")
        yield Finding("node", "warn" if passing else "fail", detail)
    if state.version != __version__:
        detail = f"it runs inferpulse {state.version or values.UNKNOWN}, and this is {__version__}"
        yield Finding("node", "warn", detail)
    name = " ".join(filter(None, (engine.name, engine.version)))
    prefix = f"{name}: " if name else ""
    if engine.hooks is None:
        yield Finding("node", "info", f"{prefix}no engine hooks are attached")
    elif engine.front_end is not None:
        yield Finding("node", "ok", f"{prefix}hooks are attached in the scheduler")
    else:
        yield Finding("node", "ok", prefix + _HOOKS.get(engine.hooks, f"{engine.hooks} hooks"))
    if engine.front_end in _FRONT_ENDS:
        yield Finding("node", "info", _FRONT_ENDS[engine.front_end])
    if engine.cpu_fallback:
        yield Finding("node", "warn", "it serves on the CPU, since no accelerator was found")
    for device in state.devices:
        detail = f"GPU {values.count(device.index)}: {device_text(device).plain}"
        yield Finding("node", "ok" if device.is_healthy else "warn", detail)
    for exporter in (name for name, works in state.exporters.items() if works):
        yield Finding("node", "ok", f"the {exporter} exporter works")
    if not state.history.enabled:
        yield Finding("node", "info", "its history is off, so requests will not outlive it")
    elif state.history.working:
        yield Finding("node", "ok", "its history is being written")
    yield from (Finding("node", "warn", text) for text in problems(state, with_hints=True))
    yield from (Finding("node", "warn", text or key) for key, text in node.fallbacks.items())
    for latest in state.incidents[:1]:
        ago = values.age(state.time - latest.time)
        yield Finding("node", "info", f"its last incident was {ago} ago: {latest.summary}")
