#!/usr/bin/env python3
"""The images' health check: prints the node's status, and exits with 0 if it takes work."""

import http.client
import os
import ssl
import sys
from pathlib import Path

TIMEOUT_S = 5
_EVERY_INTERFACE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def connect() -> http.client.HTTPConnection:
    """To the address that the entry point wrote down."""
    address = Path(os.environ.get("TMPDIR") or "/tmp", "inferpulse-address")
    scheme, host, port = address.read_text().split()
    host = host.strip("[]")
    host = _EVERY_INTERFACE.get(host, host)
    if scheme == "http":
        return http.client.HTTPConnection(host, int(port), timeout=TIMEOUT_S)
    # The certificate names the service, not the container's own address.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    return http.client.HTTPSConnection(host, int(port), timeout=TIMEOUT_S, context=unverified)


def main() -> int:
    path = os.environ.get("INFERPULSE_HEALTH_PATH", "").strip("\"' ").rstrip("/") or "/health"
    try:
        connection = connect()
        connection.request("GET", path)
        response = connection.getresponse()
        print(response.read(1024).decode(errors="replace"))
    except (OSError, ValueError, http.client.HTTPException) as error:
        print(f"The node does not answer: {error}")
        return 1
    return 0 if response.status == 200 else 1


if __name__ == "__main__":
    sys.exit(main())
