"""How facts travel from the engine core to the API server: on vLLM's own output queue.

That keeps them in order with the tokens, takes them to the right API server, and crosses hosts.
A batch rides in an output with a reserved request id, and is taken out before vLLM counts it.
"""

from collections.abc import Callable
from typing import Any

# (name, vLLM's internal request id or None, the sender's monotonic time, *values)
Fact = tuple[Any, ...]

CARRIER_ID = "__inferpulse__"
PROTOCOL = 1
ATTACH_METHOD = "inferpulse_attach"
# Set on a client class once it takes carriers out, and on a client once someone wants them.
UNPACKS = "_inferpulse_unpacks"
RECEIVER = "_inferpulse_receiver"


def make_sender(core: Any) -> Callable[[int, list[Fact]], None]:
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

    put = core.output_queue.put_nowait

    def send(client_index: int, facts: list[Fact]) -> None:
        carrier = EngineCoreOutput(CARRIER_ID, [], kv_transfer_params={"facts": facts})
        put((client_index, EngineCoreOutputs(outputs=[carrier])))

    return send


def unpack_carriers(client_class: Any) -> None:
    """On the class, and early: by the time the server starts, one call is already waiting."""
    original = client_class.get_output_async

    async def get_output_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        while True:
            message = await original(self, *args, **kwargs)
            receiver = getattr(self, RECEIVER, None)
            if receiver is None or not receiver(message):
                return message

    client_class.get_output_async = get_output_async
    setattr(client_class, UNPACKS, True)


def facts_in(message: Any) -> list[Fact] | None:
    outputs = message.outputs
    if outputs and outputs[0].request_id == CARRIER_ID:
        return list(outputs[0].kv_transfer_params["facts"])
    return None
