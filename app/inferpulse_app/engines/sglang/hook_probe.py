"""Looks for our hooks' targets in the installed SGLang's classes, with no engine.

Run by `doctor`, in a process of its own: it takes seconds, and leaves the classes patched.
"""

from typing import Any

from inferpulse.common.internal_errors import InternalErrors
from inferpulse.engines.patching import Patcher
from inferpulse.engines.plugins import has_admin_port
from inferpulse.engines.sglang import scheduler_hooks, sequences
from inferpulse.engines.sglang.alone import uses_rust_server
from inferpulse.engines.sglang.prompts import hook_prompts
from inferpulse.engines.sglang.startup_hooks import StartupHooks
from inferpulse.engines.sglang.waiting import WaitWatcher
from inferpulse_app.diagnosis.probe_process import run_as_probe
from inferpulse_app.engines.sglang import cpu

_MANAGERS = "sglang.srt.managers"


def try_hooks() -> dict[str, Any]:
    if cpu.is_needed():
        cpu.enable()
    # A broken installation is an error, and not a list of targets.
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    patcher = StartupHooks(Scheduler, InternalErrors()).patcher
    retirer = patcher.find(f"{_MANAGERS}.scheduler_components.request_retirer", "RequestRetirer")
    hook_prompts(TokenizerManager, (), patcher, lambda: False)
    WaitWatcher(Scheduler, patcher)
    fits = _all_fit(patcher, TokenizerManager, Scheduler, retirer)
    hooks = "scheduler" if fits else None
    return {"hooks": hooks, "missing": sorted(patcher.missing), "front_end": _check_front_end()}


def _check_front_end() -> list[tuple[str, str]]:
    if not uses_rust_server():
        return []
    if has_admin_port():
        return [("info", "SGLang takes its Rust server, so the engine is watched alone")]
    return [("warn", "SGLang takes its Rust server, which needs INFERPULSE_ADMIN_PORT")]


def _all_fit(patcher: Patcher, manager: type, scheduler: type, retirer: Any) -> bool:
    in_scheduler = scheduler_hooks.fits(patcher, scheduler, retirer)
    return sequences.fits(patcher, manager) and in_scheduler and retirer is not None


if __name__ == "__main__":
    run_as_probe(try_hooks)
