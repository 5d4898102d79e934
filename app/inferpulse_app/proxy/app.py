"""The proxy as an ASGI app under inferpulse."""

from collections.abc import Callable, Collection
from pathlib import Path

from inferpulse import Config, Middleware
from inferpulse.common.clock import Clock
from inferpulse.server.http.middleware import Ready
from inferpulse.server.wire.routes import RouteTable
from inferpulse_app.proxy.address import Address
from inferpulse_app.proxy.relay import Relay, Tag
from inferpulse_app.proxy.upstream import Upstream


class Proxy(Middleware):
    """`on_ready` gets the file of the generated admin token, if there is one. A request for one
    of `allowed_hosts` reaches the upstream under the upstream's own name; `*` allows all, and
    `None` leaves every `Host` as it is."""

    _prefers_process = True

    def __init__(
        self,
        address: Address,
        config: Config,
        *,
        allowed_hosts: Collection[str] | None = (),
        tag: Tag | None = None,
        on_ready: Callable[[Path | None], None] | None = None,
        clock: Clock | None = None,
    ) -> None:
        upstream = Upstream(address)
        relay = Relay(upstream, RouteTable(config.inference_paths), allowed_hosts, tag)
        super().__init__(relay, config, clock=clock)
        self.pulse.add_check("upstream", upstream.check_listening)
        self._announce = on_ready

    def _on_ready(self, ready: Ready) -> None:
        if self._announce is not None:
            self._announce(ready.token_file)
