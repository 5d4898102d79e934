"""Which methods and paths are inference routes, and the dialect that each speaks."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from inferpulse.server.wire.dialect import Route
from inferpulse.server.wire.dialects import DIALECTS, any_format

# SGLang serves its own routes for both.
METHODS = ("POST", "PUT")
_ANYWHERE = {path: route for d in DIALECTS for path, route in d.routes(d.paths).items()}
_AT_ROOT = {path: route for d in DIALECTS for path, route in d.routes(d.root_paths).items()}
_MOST_SEGMENTS = max(path.count("/") for path in _ANYWHERE)
# The first guess for a path that the operator named.
_CUSTOM = Route(any_format.DIALECT, "other")
# The variables with which Vertex AI and SGLang give a route another path.
_MOVED_BY = {
    "AIP_PREDICT_ROUTE": _AT_ROOT["/vertex_generate"],
    "SGLANG_OLLAMA_CHAT_ROUTE": _ANYWHERE["/api/chat"],
    "SGLANG_OLLAMA_GENERATE_ROUTE": _ANYWHERE["/api/generate"],
}


class RouteTable:
    def __init__(self, inference_paths: Iterable[str]) -> None:
        patterns = defaultdict(list)
        for entry in inference_paths:
            method, _, path = entry.rpartition(" ")
            fixed_parts = re.split(r"\*|\{[^/]*\}", path.rstrip("/"))
            for one in [method] if method else METHODS:
                patterns[one].append("[^/]+".join(map(re.escape, fixed_parts)))
        self._custom = {method: re.compile("|".join(some)) for method, some in patterns.items()}
        moved = {os.environ[n].rstrip("/"): r for n, r in _MOVED_BY.items() if os.environ.get(n)}
        self._at_root = _AT_ROOT | moved

    def match(self, path: str, method: str = "POST") -> Route | None:
        is_usual = method in METHODS
        if is_usual and (route := _ANYWHERE.get(path)) is not None:
            return route
        # A router's pattern ends in `$`, which also matches before a line feed.
        path = path.rstrip("/\n")
        custom = self._custom.get(method)
        is_custom = custom is not None and custom.fullmatch(path) is not None
        if not (is_usual or is_custom):
            return None
        # Only the last few segments can match, so a very long path costs no more than a short one.
        segments, suffix = path.rsplit("/", _MOST_SEGMENTS)[1:], path
        for first in range(len(segments)):
            suffix = "/" + "/".join(segments[first:])
            if (route := _ANYWHERE.get(suffix)) is not None:
                return route
        if path in self._at_root or not is_custom:
            return self._at_root.get(path)
        return self._at_root.get(suffix, _CUSTOM)
