"""Which paths are inference routes, and the dialect that each speaks."""

import re
from collections.abc import Iterable

from inferpulse.wire.dialect import Route
from inferpulse.wire.dialects import DIALECTS, any_format

_ANYWHERE = {path: route for d in DIALECTS for path, route in d.routes(d.paths).items()}
_AT_ROOT = {path: route for d in DIALECTS for path, route in d.routes(d.root_paths).items()}
_MOST_SEGMENTS = max(path.count("/") for path in _ANYWHERE)
# The first guess for a path that the operator named.
_CUSTOM = Route(any_format.DIALECT, "other")


class RouteTable:
    def __init__(self, inference_paths: Iterable[str]) -> None:
        patterns = [
            "[^/]+".join(map(re.escape, re.split(r"\*|\{[^/]*\}", path.rstrip("/"))))
            for path in inference_paths
        ]
        self._custom = re.compile("|".join(patterns)) if patterns else None

    def match(self, path: str) -> Route | None:
        if (route := _ANYWHERE.get(path)) is not None:
            return route
        path = suffix = path.rstrip("/")
        # Only the last few segments can match, so a very long path costs no more than a short one.
        segments = path.rsplit("/", _MOST_SEGMENTS)[1:]
        for first in range(len(segments)):
            suffix = "/" + "/".join(segments[first:])
            if (route := _ANYWHERE.get(suffix)) is not None:
                return route
        if path in _AT_ROOT or self._custom is None or not self._custom.fullmatch(path):
            return _AT_ROOT.get(path)
        return _AT_ROOT.get(suffix, _CUSTOM)
