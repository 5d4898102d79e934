"""The wrapped app's own health route as a readiness check, so that its 503 stays a 503."""

import time
from collections.abc import Callable

from starlette.types import ASGIApp, Scope

from inferpulse.server.http.subrequest import fetch, scope_for

# An app with no such route is asked rarely, to keep 404s out of its logs and metrics.
ABSENT_RECHECK_S = 60.0


class AppHealth:
    def __init__(
        self, app: ASGIApp, base: Scope, path: str, is_warming_up: Callable[[], bool]
    ) -> None:
        """An engine that is warming up says 503, which is no failure."""
        self._is_warming_up = is_warming_up
        self._app = app
        self._base = {key: base[key] for key in ("root_path", "state", "app") if key in base}
        self._path = path
        self._host = b"localhost"
        self._status: int | None = None
        self._skip_until = 0.0

    def learn_host(self, probe: Scope) -> None:
        """An app that checks the Host header refuses `localhost`; a real probe has the name."""
        if self._status in (400, 421):
            host = dict(probe["headers"]).get(b"host", self._host)
            if host != self._host:
                self._host, self._status, self._skip_until = host, None, 0.0

    async def check(self) -> bool:
        if time.monotonic() < self._skip_until or self._is_warming_up():
            return True
        headers = [(b"host", self._host), (b"user-agent", b"inferpulse")]
        status = (await fetch(self._app, scope_for(self._base, self._path, headers))).status
        # A route that has answered before is still there, though it says 429 now.
        answered_before = self._status is not None and not 400 <= self._status < 500
        if status in (404, 405) or (400 <= status < 500 and not answered_before):
            self._status, self._skip_until = status, time.monotonic() + ABSENT_RECHECK_S
        elif not 400 <= status < 500:
            self._status = status
        return status < 500
