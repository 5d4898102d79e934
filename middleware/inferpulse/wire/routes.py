"""Which paths are inference routes, and the dialect that each speaks."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from inferpulse.events.codes import Operation
from inferpulse.wire.dialect import Dialect
from inferpulse.wire.dialects.anthropic import Anthropic
from inferpulse.wire.dialects.llamacpp import LlamaCpp
from inferpulse.wire.dialects.ollama import Ollama
from inferpulse.wire.dialects.openai import OpenAi
from inferpulse.wire.dialects.responses import Responses
from inferpulse.wire.dialects.tgi import Tgi

DIALECTS = (OpenAi(), Responses(), Anthropic(), Ollama(), LlamaCpp(), Tgi())
OPENAI, RESPONSES, ANTHROPIC, OLLAMA, LLAMACPP, TGI = DIALECTS


class Route(NamedTuple):
    dialect: Dialect
    operation: Operation
    always_streams: bool = False


# Tracked under any prefix, so that mounted apps and prefixed routers work.
DISTINCTIVE = {
    "/chat/completions": Route(OPENAI, "chat"),
    "/v1/completions": Route(OPENAI, "text_completion"),
    "/v1/embeddings": Route(OPENAI, "embeddings"),
    "/v1/responses": Route(RESPONSES, "chat"),
    "/v1/messages": Route(ANTHROPIC, "chat"),
    "/api/generate": Route(OLLAMA, "text_completion"),
    "/api/chat": Route(OLLAMA, "chat"),
    "/api/embed": Route(OLLAMA, "embeddings"),
    "/api/embeddings": Route(OLLAMA, "embeddings"),
}
# Words that other routes end in too (`/reports/generate`), so tracked at the root only.
AT_ROOT = {
    "/completion": Route(LLAMACPP, "text_completion"),
    "/completions": Route(LLAMACPP, "text_completion"),
    "/infill": Route(LLAMACPP, "text_completion"),
    "/embedding": Route(LLAMACPP, "embeddings"),
    "/embeddings": Route(LLAMACPP, "embeddings"),
    "/responses": Route(RESPONSES, "chat"),
    "/generate": Route(TGI, "text_completion"),
    "/generate_stream": Route(TGI, "text_completion", always_streams=True),
}
_USUAL = {**DISTINCTIVE, "/v1/chat/completions": DISTINCTIVE["/chat/completions"]}
_CUSTOM = Route(OPENAI, "other")


class RouteTable:
    def __init__(self, inference_paths: Iterable[str]) -> None:
        patterns = [
            "[^/]+".join(map(re.escape, re.split(r"\*|\{[^/]*\}", path.rstrip("/"))))
            for path in inference_paths
        ]
        self._custom = re.compile("|".join(patterns)) if patterns else None

    def match(self, path: str) -> Route | None:
        if (route := _USUAL.get(path)) is not None:
            return route
        path = path.rstrip("/")
        last = path.rfind("/")
        route = DISTINCTIVE.get(path[max(path.rfind("/", 0, last), 0) :]) or AT_ROOT.get(path)
        if route is None and self._custom is not None and self._custom.fullmatch(path):
            return AT_ROOT.get(path[last:], _CUSTOM)
        return route
