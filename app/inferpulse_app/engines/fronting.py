"""Serves through our proxy, before an engine's own front end that runs none of our code."""

import asyncio
import gc
import socket
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import uvicorn

from inferpulse import Config
from inferpulse.common.streams import write_or_drop
from inferpulse.engines import Diagnosis, Engine
from inferpulse.engines.channel import subscribe
from inferpulse.engines.detached.adapter import DetachedAdapter
from inferpulse.engines.startup import note_serving
from inferpulse.schema.conditions import Health
from inferpulse.schema.devices import FRONT_END_EXITED
from inferpulse.server.http.middleware import Ready
from inferpulse_app.engines.banner import Served, banner
from inferpulse_app.proxy.address import Address
from inferpulse_app.proxy.app import Proxy
from inferpulse_app.proxy.headers import Headers
from inferpulse_app.proxy.launch import make_server
from inferpulse_app.proxy.upload import Edit

# After the engine's death, the front end has this long to give each stream an error of its own.
_LAST_WORDS_S = 1.0
# A front end also exits when its engine dies, and can do so before the kernel has closed all of
# that engine's sockets.
_DEATH_SHOWS_S = 0.5


class FrontEnd(NamedTuple):
    address: Address
    # The id of the engine's run, and how many schedulers stand behind the front end.
    run: str
    schedulers: int
    # Puts a tag on a request: it takes the tag and the headers.
    tag: Callable[[str, Headers], tuple[Headers, Edit | None]]
    kill: Callable[[], object]
    # A prefix under which it serves its routes too.
    root_path: str = ""


class FrontingProxy(Proxy):
    def __init__(self, front_end: FrontEnd, config: Config, served: Served, **options: Any) -> None:
        """`options` are uvicorn's. Blocks."""
        super().__init__(front_end.address, config, allowed_hosts=None, tag=self._tag)
        self.engine_died = False
        # Called on the event loop, once the node is open.
        self.on_started: list[Callable[[], object]] = []
        self.server: uvicorn.Server = make_server(self, config, **options)
        self._front_end = front_end
        self._served = served
        self._subscriptions = subscribe(front_end.run)
        self._make_adapter = self._attach

    def run(self, listener: socket.socket) -> None:
        gc.freeze()  # the engine's modules, which a full collection would take half a second on
        self.server.run([listener])

    def on_engine_gone(self, found: Diagnosis | None = None) -> None:
        """`found` is the cause, if a scheduler lived to give one."""
        if found is not None:
            self._adapter.engine.died(found)
        elif not self.server.should_exit:  # Ctrl-C reaches the engine too
            self._adapter.engine.exited()

    def on_front_end_gone(self) -> None:
        def report() -> None:
            if not self.server.should_exit:
                self._adapter.engine.exited(Diagnosis("unknown", FRONT_END_EXITED))

        asyncio.get_running_loop().call_later(_DEATH_SHOWS_S, report)

    def _route_path(self, scope: Any) -> str:
        return super()._route_path({"path": scope["path"], "root_path": self._front_end.root_path})

    def _tag(self, headers: Headers) -> tuple[Headers, Edit | None]:
        tag = self._adapter.tag()
        return (headers, None) if tag is None else self._front_end.tag(tag, headers)

    def _attach(self, engine: Engine) -> DetachedAdapter:
        problem = None
        if not engine.hooks_enabled:
            problem = "INFERPULSE_ENGINE_HOOKS is off"
        elif len(self._subscriptions) < self._front_end.schedulers:
            problem = "some schedulers run on other hosts, or lack the plugin"
        self._adapter = DetachedAdapter(
            engine, self._front_end.run, self._subscriptions, self.on_engine_gone, problem=problem
        )
        return self._adapter

    def _on_ready(self, ready: Ready) -> None:
        note_serving()
        loop = asyncio.get_running_loop()

        def on_health(health: Health) -> None:
            if "engine_dead" in health.reasons and not self.engine_died:
                self.engine_died = True
                loop.call_soon_threadsafe(self._stop_after_death)

        ready.availability.on_change(on_health)
        self._adapter.start()
        for callback in self.on_started:
            callback()
        text = banner(self._served, self.pulse.config.pulse_path, ready.token_file)
        write_or_drop(sys.stderr, f"{text}\n")

    def _stop_after_death(self) -> None:
        if (sequences := self._adapter.sequences) is not None:
            sequences.end_all()
        # The proxy gives an error to each stream that is open when the front end goes.
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self._front_end.kill)
        self.server.should_exit = True
