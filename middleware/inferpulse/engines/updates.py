"""What a hooked scheduler sends to each server that it feeds, once a step at most."""

from typing import Any

import msgspec

PEER_WAIT_INTERVAL_S = 0.5
# Of the reasons for which a scheduler leaves requests waiting.
LACK_OF_ROOM = ("batch_full", "kv_full")

# (name, the sequence's key or None, the scheduler's monotonic time, *values)
SchedulerEvent = tuple[Any, ...]


class CoreLoad(msgspec.Struct, array_like=True, gc=False):
    running: int
    waiting: int
    kv_usage: float
    # Of those waiting, the ones whose grammar is being compiled. Counted while none runs.
    compiling: int = 0
    # A connector is not done with requests that have ended, as on a prefill node.
    transferring: bool = False
    # It has no step to run, as its requests wait for another node's prefill or decode. It says so
    # again at least every `PEER_WAIT_INTERVAL_S`, for as long as its loop turns.
    awaits_peer: bool = False
    # Its last step left requests waiting for a slot or for KV room.
    lacks_room: bool = False


class Update(msgspec.Struct, array_like=True, gc=False):
    events: list[SchedulerEvent]
    load: CoreLoad | None = None
    # Since the last load: each step that computed something.
    durations: list[float] = []
    # For the step log, in MessagePack, and the number of reports before them. Only the companion
    # reads them.
    steps: bytes | None = None
    steps_before: int = 0


decode_update = msgspec.msgpack.Decoder(Update).decode
