"""Says which tenant a request is for, from the source that the operator believes."""

import hashlib
import hmac
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from inferpulse.schema.tenants import Tenant
from inferpulse.schema.text import clean_name, decode_header

Scope = Mapping[str, Any]
Headers = Iterable[tuple[bytes, bytes]]

_HASH_DIGITS = 12


def tenant_name(value: object) -> str | None:
    """A number is a name too, as a user's id often is."""
    if isinstance(value, bytes):
        value = decode_header(value)
    text = str(value) if type(value) is int else value
    return clean_name(text.strip(" \t\r\n")) if isinstance(text, str) else None


class Callers:
    def __init__(self, source: str | Callable[[Any], object], secret: str) -> None:
        """`source` is the parsed `tenant_from`. `secret` keys the names of API keys."""
        self._kind, _, self._name = (
            ("function", "", "") if callable(source) else source.partition(":")
        )
        self._source = source
        self._header = self._name.encode()
        self._secret = secret.encode()
        self._by_digest: dict[str, str] = {}
        # The path to the field, if the tenant is in the body.
        self.body_field = tuple(self._name.split(".")) if self._kind == "body" else ()

    def list_tenants(self, tenants: Mapping[str, Tenant]) -> None:
        self._by_digest = {key: name for name, one in tenants.items() for key in one.key_sha256}

    def has_listed_key(self, headers: Headers) -> bool:
        key = _api_key(headers) if self._kind == "api_key" else None
        return key is not None and hashlib.sha256(key).hexdigest() in self._by_digest

    def tenant_of(self, scope: Scope) -> str | None:
        """Raises what the operator's function raises."""
        if callable(self._source):
            return tenant_name(self._source(scope))
        headers = scope.get("headers", ())
        if self._kind == "header":
            # The last one: a gateway that appends its own then outranks the client's.
            values = _values(headers, self._header)
            return tenant_name(values[-1]) if values else None
        if self._kind == "baggage":
            return tenant_name(_baggage(headers).get(self._header))
        if self._kind == "api_key" and (key := _api_key(headers)):
            return self._by_digest.get(hashlib.sha256(key).hexdigest()) or self._hash(key)
        return None

    def _hash(self, key: bytes) -> str:
        """Keyed, so that nobody who sees the name can try guesses of the key against it."""
        return f"key-{hmac.digest(self._secret, key, 'sha256').hex()[:_HASH_DIGITS]}"


def credential_of(headers: Headers) -> int:
    """The same for all requests with one API key, and for all with none. It never leaves memory."""
    return hash(_api_key(headers) or b"".join(_values(headers, b"authorization")))


def _values(headers: Headers, wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if name == wanted]


def _baggage(headers: Headers) -> dict[bytes, bytes]:
    """W3C Baggage: `key=value;properties`, separated by commas, with percent-encoded values."""
    members = b",".join(_values(headers, b"baggage")).split(b",")
    pairs = (member.partition(b";")[0].partition(b"=") for member in members)
    return {key.strip(): unquote_to_bytes(value) for key, _, value in pairs}


def _api_key(headers: Headers) -> bytes | None:
    """The first of each header, which is the one that the app's auth reads."""
    for value in _values(headers, b"authorization")[:1]:
        scheme, _, key = value.strip().partition(b" ")
        if scheme.lower() == b"bearer" and key.strip():
            return key.strip()
    keys = _values(headers, b"x-api-key") or _values(headers, b"api-key")
    return keys[0].strip() if keys else None
