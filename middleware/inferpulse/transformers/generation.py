"""`model.generate`, with every report made."""

from collections.abc import Sequence
from typing import Any

from inferpulse.server.requests.handle import Request, current_request
from inferpulse.transformers.progress import Progress
from inferpulse.transformers.settings import Settings, read_settings


def generate(
    model: Any, request: Request | Sequence[Request] | None = None, **arguments: Any
) -> Any:
    """Returns `model.generate(**arguments)`, and reports the prompt's size, prefill, tokens, the
    ending and any error. It stops early once nobody waits for the answer.

    `request` is the current one unless given: give it in another thread or process. For a batch
    of several requests, give one for each row. After an error, a `streamer` is ended too.
    """
    from transformers import StoppingCriteriaList

    requests = _as_requests(request)
    settings = read_settings(model, arguments)
    if len(requests) not in (1, len(settings.prompt_tokens)):
        rows = len(settings.prompt_tokens)
        raise ValueError(f"Give one request, or one for each of the {rows} rows of the batch.")
    progress = Progress(requests, settings, arguments.get("streamer"))
    criteria = [*(arguments.get("stopping_criteria") or ()), progress.should_stop]
    if settings.pads_with_end_token:
        criteria = _watch_criteria(criteria, progress, settings, arguments.get("tokenizer"))
    arguments["stopping_criteria"] = StoppingCriteriaList(criteria)
    if not settings.searches_beams:  # which takes no streamer
        arguments["streamer"] = progress
    progress.start()
    try:
        output = model.generate(**arguments)
    except BaseException as error:
        progress.fail(error)
        raise
    progress.finish(output)
    return output


def _watch_criteria(
    criteria: list[Any], progress: Progress, settings: Settings, tokenizer: Any
) -> list[Any]:
    """A stopped row's first padding would pass for its end token. Only the criteria can tell."""
    from transformers import StopStringCriteria

    # transformers looks for its own criteria by their class, so those stay in the list too.
    stock = [one for one in criteria if type(one).__module__.startswith("transformers.")]
    if settings.stop_strings and tokenizer is not None:
        criteria = [*criteria, StopStringCriteria(tokenizer, settings.stop_strings)]
    return [*stock, *map(progress.watch, criteria)]


def _as_requests(request: Request | Sequence[Request] | None) -> list[Request]:
    if request is None:
        return [current_request()]
    requests: list[Any] = list(request) if isinstance(request, list | tuple) else [request]
    if not (requests and all(isinstance(one, Request) for one in requests)):
        raise TypeError(
            f"request must be a handle from current_request(), not {type(request).__name__}. "
            "Pass the model's inputs by name, as in input_ids=."
        )
    return requests
