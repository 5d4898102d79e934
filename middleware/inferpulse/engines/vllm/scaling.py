"""Follows elastic expert parallelism, which adds and retires engine cores while vLLM serves."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from inferpulse.engines import Engine
from inferpulse.engines.patching import Patcher

_STATE_MODULE = "vllm.entrypoints.serve.elastic_ep.middleware"


def is_retired(llm: Any) -> bool:
    """Its engine core has ended on purpose, and the API server waits to be stopped."""
    return bool(getattr(llm, "should_keep_api_server_alive", False))


class ScalingWatch:
    def __init__(
        self,
        engine: Engine,
        llm: Any,
        patcher: Patcher,
        on_scaled: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        self._engine = engine
        self._llm = llm
        self._on_scaled = on_scaled
        self._task: asyncio.Task[None] | None = None
        self._paused = False
        self._is_scaling = patcher.find(_STATE_MODULE, "get_scaling_elastic_ep")
        patcher.wrap(llm.engine_core, "commit_elastic_ep", after=self._on_commit)

    def poll(self) -> None:
        """In both states vLLM answers every request with 503, and takes no steps on purpose."""
        paused = is_retired(self._llm) or bool(self._is_scaling and self._is_scaling())
        if paused:  # each time, since a core's late report that it resumed would wake the node
            self._engine.asleep()
        elif self._paused:
            self._engine.awake()
        self._paused = paused

    def _on_commit(self, *_: Any, **__: Any) -> None:
        if not is_retired(self._llm):
            self._task = asyncio.create_task(self._on_scaled())
