"""JSON answers and checked query parameters for our own routes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import QueryParams
from starlette.responses import Response

from inferpulse.schema.catalogue import suggest

T = TypeVar("T")


class HttpError(Exception):
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.response = json_response(
            {"error": {"code": code, "message": message}}, status, headers
        )


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    safe = {"cache-control": "no-store", "x-content-type-options": "nosniff", **(headers or {})}
    return Response(msgspec.json.encode(content) + b"\n", status, safe, "application/json")


class Query:
    """A misspelt parameter is an error: ignoring it would give a wrong answer that looks right."""

    def __init__(self, params: QueryParams, allowed: Collection[str]) -> None:
        self._params = params
        for name in params:
            if name not in allowed:
                listed = ", ".join(allowed) or "none"
                message = f"Unknown parameter {name[:80]!r}; allowed: {listed}."
                raise HttpError(400, "bad_parameter", message + suggest(name[:80], allowed))

    def one(self, name: str, parse: Callable[[str], T]) -> T | None:
        text = self._params.get(name, "").strip()
        return self._parse(name, text, parse) if text else None

    def many(self, name: str, parse: Callable[[str], T]) -> frozenset[T]:
        """From `a=1,2` or `a=1&a=2`."""
        texts = (text.strip() for value in self._params.getlist(name) for text in value.split(","))
        return frozenset(self._parse(name, text, parse) for text in texts if text)

    def joined(self, name: str, parse: Callable[[str], T]) -> T | None:
        """For a list whose order matters: `a=1&a=2` is parsed as `1,2`."""
        text = ",".join(self._params.getlist(name)).strip(", ")
        return self._parse(name, text, parse) if text else None

    @staticmethod
    def _parse(name: str, text: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(text)
        except ValueError as error:
            why = str(error) if str(error).endswith((".", "?")) else f"expected {error}."
            message = f"Bad value {text[:80]!r} for {name}: {why}"
            raise HttpError(400, "bad_parameter", message) from None
