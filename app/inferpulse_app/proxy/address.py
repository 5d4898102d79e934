"""Where the upstream is. No error quotes the URL, since it may hold a password."""

import base64
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from yarl import URL

_EXAMPLE = "such as http://127.0.0.1:8080"


@dataclass(frozen=True, slots=True)
class Address:
    """`origin` is safe to print; the credentials are only in `authorization`."""

    origin: URL
    authorization: bytes | None = field(default=None, repr=False)
    # The path of a Unix socket, which is used in place of the origin's host and port.
    socket_path: str | None = None
    # How long it is known to keep an idle connection open, at least.
    keeps_alive_s: float = 0.0


def parse_address(text: str) -> Address:
    try:
        url = URL(text.strip())
        host, port = url.raw_host, url.port
    except ValueError:
        raise ValueError(f"expected a URL with a valid host and port, {_EXAMPLE}") from None
    if url.scheme not in ("http", "https"):
        raise ValueError(f"expected a URL that starts with http:// or https://, {_EXAMPLE}")
    if not host or " " in host or not port:
        raise ValueError(f"expected a URL with a valid host and port, {_EXAMPLE}")
    if url.raw_path != "/" or url.raw_query_string or url.raw_fragment:
        raise ValueError(f"expected the server's root, with no path (no /v1) or query, {_EXAMPLE}")
    if not (url.raw_user or url.raw_password):
        return Address(url.origin())
    credentials = unquote_to_bytes(f"{url.raw_user or ''}:{url.raw_password or ''}")
    return Address(url.origin(), b"Basic " + base64.b64encode(credentials))
