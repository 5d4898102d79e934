"""The process that serves our routes on `admin_port`, for an engine that runs with no middleware.

`python -m` starts it with the number of schedulers, or 0. Its standard input is a channel from the
process that starts those. No request passes through it, and it ends with the engine.
"""

import asyncio
import logging
import os
import select
import signal
import socket
import sys
import time
from typing import Any

import msgspec
import uvicorn
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from inferpulse.common.channel import Channel
from inferpulse.config import Config, ConfigError
from inferpulse.engines import Diagnosis, Engine
from inferpulse.engines.channel import Subscription, subscribe
from inferpulse.engines.detached.adapter import DetachedAdapter
from inferpulse.engines.detached.admin_process import BAD_SETTING
from inferpulse.engines.detached.events import RUN_VARIABLE
from inferpulse.engines.startup import note_serving
from inferpulse.schema.devices import FRONT_END_EXITED
from inferpulse.server.http.middleware import TRACKED, Middleware, Ready
from inferpulse.server.http.servers import listen, run_empty_lifespan
from inferpulse.server.link.process import SERVERS_SIGNALS
from inferpulse.server.requests.state import Verdict

_POLL_S = 0.05
_OWNER_ANSWERS_S = 0.5
# The server of an engine that has just been stopped may still have the port.
_BIND_WAIT_S = 3.0
# These act on requests that pass through us.
_NOT_USED = (
    *("tenant_from", "tenants", "tenants_file", "gateway", "admission", "max_concurrent"),
    *("max_queue", "max_kv_usage", "first_token_timeout", "request_timeout", "drain_notice"),
)
_STOPPED = Verdict("cancelled", "server_cancelled", "engine")
_log = logging.getLogger("inferpulse")


class AdminServer(Middleware):
    def __init__(self, config: Config, owner: "Owner", subscriptions: list[Subscription]) -> None:
        self._unused = [name for name in _NOT_USED if name in config.model_fields_set]
        defaults = {
            name: Config.model_fields[name].get_default(call_default_factory=True)
            for name in _NOT_USED
        }
        changes = {**defaults, "handle_signals": "off", "app_health_path": None}
        super().__init__(_no_such_route, config.model_copy(update=changes))
        self._owner = owner
        self._subscriptions = subscriptions
        self._has_lost_one = False
        self._make_adapter = self._attach
        self.server = _Server(
            uvicorn.Config(
                self,
                lifespan="on",
                ws="none",
                log_level="warning",
                access_log=False,
                timeout_graceful_shutdown=1,
            )
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # An inference request that comes here by mistake is none of the engine's.
        await super().__call__({**scope, TRACKED: True}, receive, send)

    def _attach(self, engine: Engine) -> DetachedAdapter:
        engine._runtime().engine.top_pid = self._owner.pid
        run = os.environ[RUN_VARIABLE]
        self._adapter = DetachedAdapter(
            engine, run, self._subscriptions, self._on_gone, is_alone=True
        )
        return self._adapter

    def _on_ready(self, ready: Ready) -> None:
        note_serving()
        if self._unused:
            message = f"{', '.join(self._unused)} cannot apply, since no request passes through us"
            self._adapter.engine.fall_back("request_settings", message)
        self._adapter.start()
        asyncio.get_running_loop().add_reader(self._owner.channel.fileno(), self._on_owner)
        self._on_owner()

    def _on_owner(self) -> None:
        """If the owner has been killed, its schedulers exit by themselves, and that is a death."""
        loop = asyncio.get_running_loop()
        self._owner.read()
        if self._owner.channel.is_closed:
            loop.remove_reader(self._owner.channel.fileno())
        if self._owner.said - {"stopping"}:
            self._adapter.schedulers.catch_up()
            loop.call_soon(self._finish, None)  # after a scheduler's own account of its death

    def _on_gone(self, found: Diagnosis | None) -> None:
        self._owner.read()
        if found is not None:
            self._finish(found)
        elif not (self._adapter.schedulers.is_stopping or "stopping" in self._owner.said):
            self._has_lost_one = True
            # Ctrl-C can end a scheduler before its owner has said anything.
            asyncio.get_running_loop().call_later(_OWNER_ANSWERS_S, self._finish, None)
        elif all(one.channel.is_closed for one in self._subscriptions):
            self._finish(None)

    def _finish(self, death: Diagnosis | None) -> None:
        if self.server.should_exit:
            return
        self.server.should_exit, said = True, self._owner.said
        if death is None and "front_end_died" in said:
            death = Diagnosis("unknown", FRONT_END_EXITED)
        elif death is None and (self._has_lost_one or "died" in said) and "stopping" not in said:
            death = Diagnosis()
        if death is not None:
            self._adapter.engine.died(death)
        if (sequences := self._adapter.sequences) is not None:
            sequences.end_all(None if death else _STOPPED)


class Owner:
    """The process that has started this one, and the engine."""

    def __init__(self) -> None:
        self.pid = os.getppid()
        self.channel = Channel(socket.socket(fileno=os.dup(sys.stdin.fileno())))
        self.has_started = False
        self.said: set[str] = set()

    def read(self) -> None:
        self.said.update(map(msgspec.msgpack.decode, self.channel.read()))
        self.has_started |= "started" in self.said
        self.said.discard("started")


class _Server(uvicorn.Server):
    def handle_exit(self, *_: Any) -> None:
        """A signal to a whole service is for the engine, and this process follows the engine."""


async def _no_such_route(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await run_empty_lifespan(receive, send)
    else:
        text = "This is inferpulse's admin port. Requests go to the engine's own port.\n"
        await PlainTextResponse(text, 404)(scope, receive, send)


def _wait_for_schedulers(owner: Owner, count: int) -> list[Subscription] | None:
    """`None` if the engine ends before it has started. It records that failure itself."""
    found: list[Subscription] = []
    while True:
        owner.read()
        found += subscribe(os.environ[RUN_VARIABLE], len(found))
        if found and (len(found) >= count > 0 or owner.has_started):
            return found
        if owner.channel.is_closed or "exit" in owner.said:
            return None
        select.select([owner.channel], [], [], _POLL_S)


def _listen(config: Config, deadline: float) -> list[socket.socket]:
    """With no port, the node still keeps its history and exports."""
    while True:
        try:
            return [listen(config.admin_host, config.admin_port or 0)]
        except OSError as error:
            if time.monotonic() > deadline:
                _log.error("inferpulse: admin_port is not served. %s", error)
                return []
            time.sleep(_POLL_S)


def main() -> int:
    for number in SERVERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    owner, bind_by = Owner(), time.monotonic() + _BIND_WAIT_S
    try:
        config = Config()
    except ConfigError as error:
        _log.error("inferpulse records nothing of this engine. %s", error)
        return BAD_SETTING
    if (subscriptions := _wait_for_schedulers(owner, int(sys.argv[1]))) is not None:
        AdminServer(config, owner, subscriptions).server.run(_listen(config, bind_by))
    return 0


if __name__ == "__main__":
    sys.exit(main())
