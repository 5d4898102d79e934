"""The dashboard's files. They hold no data, so they need no token."""

import asyncio
import hashlib
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).with_name("static")
# Not from `mimetypes`: the host's table can be wrong, and browsers then refuse a module.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


class _File(NamedTuple):
    content: bytes
    media_type: str
    etag: str


class Dashboard:
    def __init__(self, prefix: str) -> None:
        # Relative, so that it holds behind any mount, root_path or rewriting proxy.
        self._location = f"./{quote(prefix.rpartition('/')[2])}/"
        self._files: dict[str, _File] | None = None

    async def respond_to(self, request: Request, path: str) -> Response | None:
        """`path` follows the prefix. `None` means that it is not one of the dashboard's."""
        if request.method not in ("GET", "HEAD"):
            return None
        if not path:
            return Response(status_code=307, headers={"location": self._location})
        if path != "/" and not path.startswith("/static/"):
            return None
        if self._files is None:
            self._files = await asyncio.to_thread(_read_files)
        if (file := self._files.get(path)) is None:
            return None
        headers = {**_HEADERS, "etag": file.etag}
        if file.etag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(file.content, headers=headers, media_type=file.media_type)


def _read_files() -> dict[str, _File]:
    files = {}
    for path in _FOLDER.iterdir():
        if media_type := _MEDIA_TYPES.get(path.suffix):
            content = path.read_bytes()
            etag = f'"{hashlib.sha256(content).hexdigest()[:16]}"'
            route = "/" if path.name == "index.html" else f"/static/{path.name}"
            files[route] = _File(content, media_type, etag)
    return files
