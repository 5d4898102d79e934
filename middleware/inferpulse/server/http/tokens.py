"""The admin token and the metrics token: who bears one, and keeping both from the app."""

import asyncio
import logging
import secrets
from pathlib import Path

from starlette.types import Scope

from inferpulse.common.notices import Notices
from inferpulse.common.secret_files import TOKEN_FILE, load_or_create_secret
from inferpulse.config import Config

_CREDENTIAL_HEADERS = {b"authorization", b"proxy-authorization", b"x-api-key", b"api-key"}
_WITHHELD = "inferpulse.withheld"


class _Withheld:
    """A header that was taken out of a scope. A wrapped app that is mounted in another can still
    check it, and an app that prints its scope shows nothing."""

    def __init__(self, authorization: bytes) -> None:
        self.bears = lambda token: _is_bearer_of(authorization, token)


class Tokens:
    def __init__(self, config: Config, notices: Notices) -> None:
        # Of the generated admin token, if there is one.
        self.file: Path | None = None
        self._state_dir = config.state_dir
        self._notices = notices
        admin, metrics = config.admin_token, config.metrics_token
        self._admin = admin.get_secret_value().encode() if admin else None
        self._metrics = metrics.get_secret_value().encode() if metrics else None
        if metrics is not None and metrics == admin:
            message = "metrics_token is the admin token too, so a scraper could drain this node"
            notices.warn("metrics_token", message, "node")

    @property
    def has_admin_token(self) -> bool:
        return self._admin is not None

    async def load(self) -> None:
        """Without an admin token the routes stay shut, and serving goes on."""
        if self._admin is not None:
            return
        try:
            token, self.file = await asyncio.to_thread(
                load_or_create_secret, self._state_dir, TOKEN_FILE
            )
        except OSError as error:
            message = f"no admin token, so /pulse is shut: {error}. Set admin_token or state_dir."
            self._notices.warn("admin_token", message, "node")
        else:
            self._admin = token.encode()
            self._notices.clear("admin_token", "node")

    def is_admin(self, scope: Scope) -> bool:
        return _bears(scope, self._admin)

    def may_scrape_callers(self, scope: Scope) -> bool:
        """Whether `/metrics` may tell it of tenants and of single requests."""
        return _bears(scope, self._admin) or _bears(scope, self._metrics)

    def withhold(self, scope: Scope, *, is_inference: bool) -> None:
        """Takes each header that holds one of the tokens out of the scope."""
        headers, ours = scope.get("headers", ()), []
        for header in headers:
            if header[0] in _CREDENTIAL_HEADERS and self._holds_token(header[1]):
                ours.append(header)
        if not ours:
            return
        scope[_WITHHELD] = _Withheld(_authorization(scope))
        scope["headers"] = [header for header in headers if header not in ours]
        if is_inference:
            message = (
                "an inference request bore admin_token or metrics_token, which the app never "
                "gets. If it is the serving API key too, give inferpulse a token of its own"
            )
            self._notices.fallback("token_withheld", message, "node", logging.WARNING)

    def _holds_token(self, value: bytes) -> bool:
        offered = value.strip().rpartition(b" ")[2]
        return _is_same(offered, self._admin) or _is_same(offered, self._metrics)


def _bears(scope: Scope, token: bytes | None) -> bool:
    withheld = scope.get(_WITHHELD)
    return _is_bearer_of(_authorization(scope), token) or bool(withheld and withheld.bears(token))


def _authorization(scope: Scope) -> bytes:
    return next((value for name, value in scope["headers"] if name == b"authorization"), b"")


def _is_bearer_of(authorization: bytes, token: bytes | None) -> bool:
    scheme, _, offered = authorization.strip().partition(b" ")
    return _is_same(offered.strip(), token) and scheme.lower() == b"bearer"


def _is_same(offered: bytes, token: bytes | None) -> bool:
    return token is not None and secrets.compare_digest(offered, token)
