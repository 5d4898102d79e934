"""The `INFERPULSE_*` variables."""

import os
import re

from inferpulse.parsing.values import unquote

PREFIX = "INFERPULSE_"
# For a Service called inferpulse or inferpulse-anything, Kubernetes sets variables in every pod.
# Some of their names are settings, such as INFERPULSE_AGENT_PORT=tcp://10.0.0.7:9000.
_LINK_NAME = re.compile(r"(\w+_)?(service_host|service_port\w*|port_\d+_\w+)")
_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://\S+:\d+")


def read_environment() -> dict[str, str]:
    """The `INFERPULSE_*` variables that hold a value, by field name. A service link is not one."""
    found = {
        name.strip().lower().removeprefix(PREFIX.lower()): unquote(value)
        for name, value in os.environ.items()
        if name.strip().upper().startswith(PREFIX) and unquote(value)
    }
    return {name: value for name, value in found.items() if not _is_service_link(name, value)}


def _is_service_link(name: str, value: str) -> bool:
    is_address = name.endswith("port") and _LINK_VALUE.fullmatch(value)
    return bool(is_address or _LINK_NAME.fullmatch(name))
