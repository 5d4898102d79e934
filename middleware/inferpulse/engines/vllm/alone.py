"""Hooks in the process that starts vLLM's engine cores, which runs the server on `admin_port`.

That is `vllm serve` itself, whatever its front end, or the program that makes an `LLM`.
"""

import logging
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

from inferpulse.engines.detached.admin_process import AdminProcess
from inferpulse.engines.patching import Hook, Patcher

_ADMIN = "_inferpulse_admin"
# What `vllm serve` raises. Its Rust front end also exits, with 1, when the engine has died.
_DEATH = re.compile(
    r"^(?P<killed_front_end>Process RustFrontend .* code -)|^(Engine core p|P)rocess .* died "
)


def hook_owner(patcher: Patcher, publish: Hook, *, is_wanted: Callable[[], bool]) -> None:
    """`publish` makes an engine core in this process report."""

    def start(owner: Any, local_engine_count: int = 1, *_: Any, **__: Any) -> None:
        if is_wanted():
            setattr(owner, _ADMIN, AdminProcess(local_engine_count))

    def before_shutdown(manager: Any, *_: Any, **__: Any) -> None:
        """vLLM also shuts the engine cores down once one of its processes has died."""
        if (admin := getattr(manager, _ADMIN, None)) is None:
            return
        error = sys.exception()
        death = _DEATH.search(str(error)) if type(error) is RuntimeError else None
        if death and death["killed_front_end"]:
            admin.tell("front_end_died")
        elif death or getattr(manager, "failed_proc_name", None) or manager.finished_procs():
            admin.tell("died")
        else:
            admin.tell("stopping")

    def close(result: object, owner: Any, *_: Any, **__: Any) -> None:
        if (admin := getattr(owner, _ADMIN, None)) is not None:
            admin.close()

    def on_built_here(result: None, client: Any, *_: Any, **__: Any) -> None:
        if (admin := getattr(client, _ADMIN, None)) is not None:
            publish(client.engine_core)
            weakref.finalize(client, admin.close)

    def on_ray_actors(*_: Any, **__: Any) -> None:
        if is_wanted():
            logging.getLogger("inferpulse").warning(
                "admin_port is not served: engine cores that are Ray actors cannot be watched alone"
            )

    manager = patcher.find("vllm.v1.engine.utils", "CoreEngineProcManager")
    patcher.wrap(manager, "__init__", ["local_engine_count"], before=start, failed=close)
    patcher.wrap(manager, "shutdown", before=before_shutdown, after=close)
    actors = patcher.find("vllm.v1.engine.utils", "CoreEngineActorManager")
    patcher.wrap(actors, "__init__", before=on_ray_actors)
    # With VLLM_ENABLE_V1_MULTIPROCESSING=0.
    client = patcher.find("vllm.v1.engine.core_client", "InprocClient")
    patcher.wrap(
        client,
        "__init__",
        before=lambda owner, *_, **__: start(owner),
        after=on_built_here,
        failed=close,
    )
    patcher.wrap(client, "shutdown", after=close)
