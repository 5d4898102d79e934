"""Whether NVML answers here, and what it says of each GPU."""

import msgspec

from inferpulse.companion.devices.monitor import DRIVER_TIMEOUT_S
from inferpulse_app.diagnosis.finding import Finding
from inferpulse_app.diagnosis.probe_process import ProbeFailed, run_probe
from inferpulse_app.records.schema import Device
from inferpulse_app.views import values
from inferpulse_app.views.node import device_text


async def check_gpus() -> list[Finding]:
    try:
        found = await run_probe("inferpulse_app.diagnosis.gpu_probe", DRIVER_TIMEOUT_S)
    except TimeoutError:
        hung = f"the NVIDIA driver did not answer in {DRIVER_TIMEOUT_S:.0f} s"
        return [Finding("gpus", "fail", hung)]
    except ProbeFailed as error:
        return [Finding("gpus", "fail", f"NVML cannot be used: {error}")]
    if found is None:
        return [Finding("gpus", "info", "no NVIDIA driver here, so no GPU is monitored")]
    devices = msgspec.convert(found["devices"], list[Device])
    driver = f"driver {found['driver'] or values.UNKNOWN}, {values.pluralize(len(devices), 'GPU')}"
    findings = [Finding("gpus", "ok" if devices else "warn", driver)]
    for device in devices:
        detail = f"GPU {values.count(device.index)}: {device_text(device).plain}"
        if device.status in ("lost", "needs_reset"):
            findings.append(Finding("gpus", "fail", detail))
        else:
            findings.append(Finding("gpus", "ok" if device.is_healthy else "warn", detail))
    if not found["xid_events"]:
        detail = "Xid events are not available, so faults are found by polling alone"
        findings.append(Finding("gpus", "warn", detail))
    return findings
