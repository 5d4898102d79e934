"""How updates travel from the engine core to the API server: on vLLM's own output queue.

That keeps them in order with the tokens, takes them to the right API server, and crosses hosts.
An update is an output with a reserved request id, and is taken out before vLLM counts it. At a
step's end it goes first in that step's own message, which saves the API server a message of ours.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from inferpulse.common.channel import encode
from inferpulse.engines.updates import Update, decode_update

EVENTS_REQUEST_ID = "__inferpulse__"
PROTOCOL = 8
ATTACH_METHOD = "inferpulse_attach"
# Set on vLLM's client class once it takes our updates out, and on a client once they have a reader.
_INSTALLED = "_inferpulse_installed"
_RECEIVER = "_inferpulse_receiver"
# The most that two machines' clocks are taken to drift apart, in seconds a second.
_DRIFT = 1e-4


class Sender:
    def __init__(self, core: Any) -> None:
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

        self._output, self._message = EngineCoreOutput, EngineCoreOutputs
        # An engine core in its caller's process has none, and no API server either.
        self._queue: Any = getattr(core, "output_queue", None)

    def send(self, client_index: int, update: Update, step_message: Any = None) -> None:
        """`step_message` is one that vLLM is about to send to that API server."""
        output = self._output(EVENTS_REQUEST_ID, [], kv_transfer_params={"update": encode(update)})
        if step_message is not None and step_message.outputs:
            step_message.outputs.insert(0, output)
        else:
            self._queue.put_nowait((client_index, self._message(outputs=[output])))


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


def take_update(message: Any) -> Update | None:
    outputs = message.outputs
    if outputs and outputs[0].request_id == EVENTS_REQUEST_ID:
        return decode_update(outputs.pop(0).kv_transfer_params["update"])
    return None


class ClockOffsets:
    """An engine core's clock may be another machine's. The fastest message gives the best measure,
    and a late event loop then moves none of its times."""

    def __init__(self) -> None:
        # By rank: our clock less the engine core's, and when that was measured.
        self._by_rank: dict[int, tuple[float, float]] = {}

    def measure(self, rank: int, sent_at: float) -> float:
        now = time.monotonic()
        offset, measured_at = self._by_rank.get(rank, (math.inf, now))
        offset = min(now - sent_at, offset + (now - measured_at) * _DRIFT)
        self._by_rank[rank] = offset, now
        return offset
