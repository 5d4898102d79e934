"""How events travel from the engine core to the API server: on vLLM's own output queue.

That keeps them in order with the tokens, takes them to the right API server, and crosses hosts.
A batch is an output with a reserved request id, and is taken out before vLLM counts it. At a step's
end it goes first in that step's own message, which saves the API server a message of ours.
"""

import asyncio
import json
from collections.abc import Callable
from typing import Any

# (name, vLLM's internal request id or None, the sender's monotonic time, *values)
CoreEvent = tuple[Any, ...]

EVENTS_REQUEST_ID = "__inferpulse__"
PROTOCOL = 6
ATTACH_METHOD = "inferpulse_attach"
# Set on vLLM's client class once it takes our batches out, and on a client once they have a reader.
_INSTALLED = "_inferpulse_installed"
_RECEIVER = "_inferpulse_receiver"
_LABEL = "inferpulse"


class Sender:
    def __init__(self, core: Any) -> None:
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

        self._output, self._message = EngineCoreOutput, EngineCoreOutputs
        self._put = core.output_queue.put_nowait

    def send(self, client_index: int, facts: list[CoreEvent], step_message: Any = None) -> None:
        """`step_message` is one that vLLM is about to send to that API server."""
        output = self._output(EVENTS_REQUEST_ID, [], kv_transfer_params={"facts": facts})
        if step_message is not None and step_message.outputs:
            step_message.outputs.insert(0, output)
        else:
            self._put((client_index, self._message(outputs=[output])))


async def call_every_core(client: Any, method: str, *arguments: object) -> list[Any]:
    """Before 0.32, vLLM's own call returns only the first engine core's answer."""
    if hasattr(client, "call_utility_all_async"):
        return list(await client.call_utility_all_async(method, *arguments))
    call = client._call_utility_async
    return await asyncio.gather(*(call(method, *arguments, engine=e) for e in client.core_engines))


def install(client_class: Any) -> None:
    """On the class, and early: by the time the server starts, one call is already waiting."""
    original = client_class.get_output_async

    async def get_output_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        while True:
            message = await original(self, *args, **kwargs)
            receiver = getattr(self, _RECEIVER, None)
            if receiver is None or not receiver(message):
                return message

    client_class.get_output_async = get_output_async
    setattr(client_class, _INSTALLED, True)


def is_installed(client: Any) -> bool:
    return getattr(client, _INSTALLED, False)


def receive_with(client: Any, receiver: Callable[[Any], bool]) -> None:
    """`receiver` gets each message, and returns whether all of it was ours."""
    setattr(client, _RECEIVER, receiver)


def take_events(message: Any) -> list[CoreEvent] | None:
    outputs = message.outputs
    if outputs and outputs[0].request_id == EVENTS_REQUEST_ID:
        return list(outputs.pop(0).kv_transfer_params["facts"])
    return None


def add_label(request: Any, request_id: str, tenant: str | None, sent_at: float) -> None:
    """Lets the other API servers name this request. Trace headers are the one field that reaches
    the scheduler and affects nothing there."""
    label = json.dumps([request_id, tenant, sent_at])
    request.trace_headers = {**(request.trace_headers or {}), _LABEL: label}


def take_label(request: Any) -> Any:
    """In the engine core. It leaves the headers as the client sent them."""
    if not request.trace_headers or _LABEL not in request.trace_headers:
        return None
    headers = dict(request.trace_headers)
    label = json.loads(headers.pop(_LABEL))
    request.trace_headers = headers or None
    return label
