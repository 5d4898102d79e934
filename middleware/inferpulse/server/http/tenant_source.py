"""Sets up the reading of tenants when the server starts, and follows `tenants_file`."""

import secrets
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from inferpulse.common.notices import Notices
from inferpulse.common.secret_files import TENANT_SECRET_FILE, load_or_create_secret
from inferpulse.common.state_dir import open_state_dir, staged_file
from inferpulse.config import Config, ConfigError
from inferpulse.schema.tenants import EVERYBODY_ELSE, Tenant
from inferpulse.server.admission.callers import Callers

POLL_S = 0.5
_WARNING = "tenants_file"


class TenantSource:
    """All of it blocks."""

    def __init__(
        self, config: Config, notices: Notices, apply: Callable[[Mapping[str, Tenant]], None]
    ) -> None:
        """`apply` is given each version of the file."""
        self._config, self._notices, self._apply = config, notices, apply
        self.callers = None
        if (source := config.tenant_from) is not None:
            self.callers = Callers(source, self._secret() if source == "api_key" else "")
        # The file as it was last read and last acted on, or why it could not be read.
        self._read: bytes | str | None = None
        self._taken: bytes | str | None = None
        if config.tenants_file is None:
            self._list(config.tenants)
        else:
            self._list(tenants := first_tenants(config))
            apply(tenants)
            self.poll()
            self.poll()

    def poll(self) -> None:
        """A change counts once it has been read twice, since an editor may be half way through."""
        from inferpulse.config.tenants_file import parse_tenants_file, read_bytes

        if (path := self._config.tenants_file) is None:
            return
        before = self._read
        try:
            self._read = read_bytes(path)
        except ConfigError as error:
            self._read = str(error)
        if self._read != before or self._read == self._taken:
            return
        self._taken = content = self._read
        self._notices.clear(_WARNING, "node")
        try:
            if isinstance(content, str):
                raise ConfigError(content)
            tenants = parse_tenants_file(content, path)
        except ConfigError as error:
            self._notices.warn(_WARNING, f"{error} The last good one still holds.", "node")
            return
        self._list(tenants)
        self._apply(tenants)
        with suppress(OSError):  # then a restart needs a good file
            copy = _last_good(self._config.state_dir, path)
            with staged_file(copy.parent, content) as staged:
                staged.rename(copy)

    def _list(self, tenants: Mapping[str, Tenant]) -> None:
        source, problem = self._config.tenant_from, None
        if self.callers is not None:
            self.callers.list_tenants(tenants)
        if source is None and self._config.gateway is None and tenants.keys() - {EVERYBODY_ELSE}:
            problem = "no request will match tenants, as tenant_from is unset"
        elif source != "api_key" and any(tenant.key_sha256 for tenant in tenants.values()):
            problem = "key_sha256 is ignored, as tenant_from is not api_key"
        if problem is None:
            self._notices.clear("tenants", "node")
        else:
            self._notices.warn("tenants", problem, "node")

    def _secret(self) -> str:
        if (secret := self._config.tenant_secret) is not None:
            return secret.get_secret_value()
        try:
            return load_or_create_secret(self._config.state_dir, TENANT_SECRET_FILE)[0]
        except OSError as error:
            message = (
                f"the names of API keys will change at each start: {error}. Set tenant_secret."
            )
            self._notices.warn("tenant_secret", message, "node")
            return secrets.token_urlsafe(32)


def first_tenants(config: Config) -> Mapping[str, Tenant]:
    """Those with which a server starts. A bad edit must not turn a restart into an outage, so the
    last good file is kept in `state_dir`. With none, this raises `ConfigError`."""
    if (path := config.tenants_file) is None:
        return config.tenants
    from inferpulse.config.tenants_file import parse_tenants_file, read_bytes

    try:
        return parse_tenants_file(read_bytes(path), path)
    except ConfigError:
        with suppress(ConfigError, OSError):
            return parse_tenants_file(read_bytes(_last_good(config.state_dir, path)), path)
        raise


def _last_good(state_dir: Path | None, path: Path) -> Path:
    return open_state_dir(state_dir) / f"tenants-{zlib.crc32(bytes(path.absolute())):08x}"
