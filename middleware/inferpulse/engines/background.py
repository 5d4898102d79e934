"""Keeps a Responses API request with `background: true` in flight until its task has ended.

vLLM and SGLang serve that API alike: `create_responses` starts a task, keeps it in
`background_tasks` under the response's id, and answers that the response is queued.
"""

import asyncio
from typing import Any

from inferpulse.engines.patching import Patcher
from inferpulse.server.requests.handle import Request, current_request


def hook_background_responses(state: Any, patcher: Patcher) -> None:
    """`state` is the app's. A model that does not generate has no such API."""
    if (serving := getattr(state, "openai_serving_responses", None)) is None:
        return

    def on_created(answer: object, request: Any, *_: Any, **__: Any) -> None:
        # A client can choose the id, so only a background request may claim the task.
        task = serving.background_tasks.get(request.request_id) if request.background else None
        if task is not None and (handle := current_request()).id is not None:
            following = _follow(serving, request.request_id, task, handle)
            handle.continues_in(asyncio.create_task(following))

    if patcher.has_set(serving, ["background_tasks", "response_store", "cancel_responses"]):
        patcher.wrap(serving, "create_responses", ["request"], after=on_created)


async def _follow(
    serving: Any, response_id: str, task: asyncio.Task[None], handle: Request
) -> None:
    """A cancelled task would leave its response queued for ever, to a client that polls it. So a
    deadline goes through the engine's own way to cancel."""
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        if not task.done():
            await serving.cancel_responses(response_id)
        raise
    except ValueError:  # how vLLM refuses a request; 0.26 lets it out of the task
        handle._mark("gave_up")
        return
    # The task keeps its errors, and its being cancelled, to itself.
    status = getattr(serving.response_store.get(response_id), "status", None)
    if status == "cancelled":
        raise asyncio.CancelledError
    if status == "failed":
        handle._mark("gave_up")
