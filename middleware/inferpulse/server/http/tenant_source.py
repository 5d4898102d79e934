"""Sets up the reading of tenants, when the server starts."""

import secrets

from inferpulse.common.notices import Notices
from inferpulse.common.secret_files import TENANT_SECRET_FILE, load_or_create_secret
from inferpulse.config import Config
from inferpulse.schema.tenants import EVERYBODY_ELSE
from inferpulse.server.admission.callers import Callers


def open_callers(config: Config, notices: Notices) -> Callers | None:
    """`None` if there are no tenants. Blocks."""
    source, tenants = config.tenant_from, config.tenants
    if source is None and config.gateway is None and tenants.keys() - {EVERYBODY_ELSE}:
        notices.warn("tenants", "no request will match tenants, as tenant_from is unset", "node")
    elif source != "api_key" and any(tenant.key_sha256 for tenant in tenants.values()):
        notices.warn("tenants", "key_sha256 is ignored, as tenant_from is not api_key", "node")
    if source is None:
        return None
    return Callers(source, tenants, _secret(config, notices) if source == "api_key" else "")


def _secret(config: Config, notices: Notices) -> str:
    if config.tenant_secret is not None:
        return config.tenant_secret.get_secret_value()
    try:
        return load_or_create_secret(config.state_dir, TENANT_SECRET_FILE)[0]
    except OSError as error:
        message = f"the names of API keys will change at each start: {error}. Set tenant_secret."
        notices.warn("tenant_secret", message, "node")
        return secrets.token_urlsafe(32)
