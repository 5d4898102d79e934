"""SGLang with `admin_port` and no middleware: its Rust server, or an `Engine` in a program.

One part runs the server on that port, in the process that starts the schedulers. The other makes
a scheduler's events for it.
"""

import inspect
import os
import re
import sys
from typing import Any

from inferpulse.engines.detached.admin_process import AdminProcess
from inferpulse.engines.detached.events import DROPPED, Arrival
from inferpulse.engines.patching import Patcher
from inferpulse.engines.sglang.description import priority_sign
from inferpulse.engines.sglang.ids import finish_reason, place_in_queue
from inferpulse.engines.updates import SchedulerEvent
from inferpulse.schema.text import MAX_TEXT_LENGTH

HTTP_SERVER = "sglang.srt.entrypoints.http_server"
# The Rust server adds a number of its own to an id that may not be unique.
_SUFFIX = re.compile(r"(?:(?<=^cmpl-[0-9a-f]{32})-\d+)?#[0-9a-f]+$")


def uses_rust_server() -> bool:
    given = os.environ.get("SGLANG_RUST_SERVER", "")
    return given.strip().lower() not in ("", "0", "false", "no", "n")


def hook_owner(module: Any, patcher: Patcher) -> None:
    """`module` has SGLang's `Engine`, which starts the schedulers of its servers too."""
    started: list[AdminProcess] = []
    schedulers: list[Any] = []

    def start(*_: Any, **__: Any) -> None:
        if HTTP_SERVER in sys.modules and not uses_rust_server():
            return  # it has the middleware
        started.append(AdminProcess(schedulers=None))
        kill = inspect.unwrap(module.kill_process_tree)
        for one in list(sys.modules.values()):  # several have imported it by name
            named = getattr(one, "__dict__", {}).get("kill_process_tree")
            if named is not None and inspect.unwrap(named) is kill:
                patcher.wrap(one, "kill_process_tree", before=before_kill)

    def on_started(parts: tuple[Any, ...], *_: Any, **__: Any) -> None:
        for admin in started:
            admin.tell("started")
        schedulers[:] = [
            one for part in parts for one in getattr(part, "scheduler_procs", None) or ()
        ]

    def before_kill(pid: int | None, include_parent: bool = True, *_: Any, **__: Any) -> None:
        """SGLang ends by killing all that it has started. After a death it may kill itself too."""
        has_died = (pid and include_parent) or any(one.exitcode for one in schedulers)
        for admin in started if pid in (None, os.getpid()) else ():
            admin.tell("died" if has_died else "stopping")
            admin.close()

    patcher.wrap(module.Engine, "_launch_subprocesses", before=start, after=on_started)


def arrival_of(request: Any, key: int, model: str, now: float) -> list[SchedulerEvent]:
    """SGLang sends each choice by itself, and does not say which belong together."""
    if request.rid.startswith("HEALTH_CHECK"):
        return []
    name = _SUFFIX.sub("", request.rid)[:MAX_TEXT_LENGTH]
    priority = place_in_queue(request.priority, priority_sign())
    arrival = Arrival(key, len(request.origin_input_ids), priority, str(key), None)
    arrival.client_id = arrival.response_id = name
    arrival.session, arrival.model = getattr(request, "session_id", None), model
    return [("arrived", None, now, arrival)]


def ending_of(request: Any, key: int, now: float) -> SchedulerEvent:
    ending = request.finished_reason.to_json() if request.finished() else {"type": "abort"}
    reason = finish_reason(ending, request.sampling_params.stop_token_ids)
    if reason == "abort":
        status = ending.get("status_code")
        reason = DROPPED if not status else "overloaded" if status == 503 else "bad_request"
    return "ended", None, now, key, reason
