"""Which hooks would attach to the vLLM that is installed here."""

import os
from importlib import metadata, util

from inferpulse_app.diagnosis.finding import Finding
from inferpulse_app.diagnosis.probe_process import ProbeFailed, run_probe
from inferpulse_app.exits import print_error

IMPORT_TIMEOUT_S = 120.0
_HOOK_LEVELS = {
    "scheduler": "the API server and scheduler hooks fit this vLLM",
    "api": "only the API server hooks fit this vLLM",
    None: "no hooks fit this vLLM, so events would come from the wire only",
}


def _has_vllm() -> bool:
    return util.find_spec("vllm") is not None


def check_installation() -> list[Finding]:
    if not _has_vllm():
        return [Finding("hooks", "info", "vLLM is not installed here, so there is none to hook")]
    if "inferpulse" not in metadata.entry_points(group="vllm.general_plugins").names:
        detail = "vLLM cannot find the plugin for the scheduler hooks: reinstall inferpulse"
        return [Finding("hooks", "warn", detail)]
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "inferpulse" not in allowed.split(","):
        detail = "VLLM_PLUGINS lacks inferpulse, so plain `vllm serve` gets no scheduler hooks"
        return [Finding("hooks", "warn", detail)]
    return [Finding("hooks", "ok", "the vLLM plugin is registered")]


async def try_hooks() -> list[Finding]:
    if not _has_vllm():
        return []
    print_error("No node is running, so vLLM is loaded to try the hooks. That takes a while.")
    try:
        found = await run_probe("inferpulse_app.engines.vllm.hook_probe", IMPORT_TIMEOUT_S)
    except TimeoutError:
        detail = f"not known: vLLM did not load in {IMPORT_TIMEOUT_S:.0f} s"
        return [Finding("hooks", "warn", detail)]
    except ProbeFailed as error:
        return [Finding("hooks", "fail", f"they could not be tried on vLLM: {error}")]
    if not found["missing"]:
        return [Finding("hooks", "ok", _HOOK_LEVELS[found["hooks"]])]
    detail = f"{_HOOK_LEVELS[found['hooks']]}; missing or changed: {', '.join(found['missing'])}"
    return [Finding("hooks", "warn", detail)]
