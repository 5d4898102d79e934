"""Which headers cross the proxy, and the few that it writes itself."""

import ipaddress
import re
from collections.abc import Collection

from starlette.types import Scope

from inferpulse_app.proxy.address import Address

Headers = list[tuple[bytes, bytes]]

_PORT = re.compile(r":\d*$")
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)


def has_foreign_host(scope: Scope, allowed_hosts: Collection[str]) -> bool:
    """Whether the request names a host that is not known to be this machine. A web page whose DNS
    name has been pointed at 127.0.0.1 sends such requests, and Ollama refuses them."""
    given = dict(scope["headers"]).get(b"host", b"").decode("latin-1")
    name = host_name(given)
    if "*" in allowed_hosts or name in ("", "localhost", *allowed_hosts):
        return False
    try:
        return not ipaddress.ip_address(name).is_loopback
    except ValueError:
        return True


def host_name(host: str) -> str:
    """Without its port or brackets, and in lower case."""
    name = host.strip().lower()
    return (name if name.count(":") > 1 and "]" not in name else _PORT.sub("", name)).strip("[].")


def for_upstream(
    scope: Scope, address: Address, via: bytes, *, tracked: bool, keeps_host: bool
) -> Headers:
    received: Headers = scope["headers"]
    headers = _end_to_end(received)
    present = dict(headers)
    written = {
        b"via": _append_to_header(headers, b"via", f"{scope['http_version']} ".encode() + via)
    }
    if b"x-forwarded-proto" not in present:
        written[b"x-forwarded-proto"] = scope["scheme"].encode()
    if b"x-forwarded-host" not in present and b"host" in present:
        written[b"x-forwarded-host"] = present[b"host"]
    peer = scope["client"][0].encode() if scope.get("client") else b"unknown"
    written[b"x-forwarded-for"] = _append_to_header(headers, b"x-forwarded-for", peer)
    if b"forwarded" in present:  # or its last entry, which servers trust, would be the client's
        node = b'for="[%b]"' % peer if b":" in peer else b"for=" + peer
        written[b"forwarded"] = _append_to_header(headers, b"forwarded", node)
    if tracked and b"accept-encoding" in present:
        # Most clients offer gzip unasked, and a compressed answer shows no tokens and no errors.
        written[b"accept-encoding"] = b"identity"
    if address.authorization is not None:
        written[b"authorization"] = address.authorization
    if not address.keeps_alive_s:
        written[b"connection"] = b"close"
    host = (keeps_host and dict(received).get(b"host")) or address.origin.raw_authority.encode()
    # Our server has answered `Expect`.
    left_out = {b"host", b"expect", *written}
    kept = [header for header in headers if header[0] not in left_out]
    return [(b"host", host), *kept, *written.items()]


def for_client(received: Headers, address: Address) -> Headers:
    return [
        (name, _relative(value, address) if name == b"location" else value)
        for name, value in _end_to_end(received)
    ]


def list_items(headers: Headers, name: bytes) -> list[bytes]:
    """The comma-separated items of every header of that name, in lower case."""
    return [
        item.strip().lower()
        for found, value in headers
        if found == name
        for item in value.split(b",")
    ]


def _end_to_end(headers: Headers) -> Headers:
    left_out = {*_HOP_BY_HOP, *list_items(headers, b"connection")}
    if list_items(headers, b"transfer-encoding"):
        left_out.add(b"content-length")  # it did not frame this body, so it may not be true
    return [header for header in headers if header[0] not in left_out]


def _append_to_header(headers: Headers, name: bytes, item: bytes) -> bytes:
    return b", ".join([*(value for found, value in headers if found == name), item])


def _relative(location: bytes, address: Address) -> bytes:
    """The upstream builds links from the Host that we sent, so they would bypass the proxy."""
    path = location.removeprefix(str(address.origin).encode())
    return path if path.startswith(b"/") and path[1:2] not in (b"/", b"\\") else location
