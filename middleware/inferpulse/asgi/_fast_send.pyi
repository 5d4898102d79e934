from collections.abc import Awaitable, Callable

from starlette.types import Message, Send

from inferpulse.asgi.compiled_send import CompiledSendWrapper
from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.requests.record import Record

class FastSend:
    def __init__(
        self,
        wrapper: CompiledSendWrapper,
        send: Send,
        clock: Callable[[], float],
        record: Record,
        response: ParsedResponse,
        /,
    ) -> None: ...
    def __call__(self, message: Message) -> Awaitable[None]: ...
    def arm(
        self,
        head: bytes,
        tail: bytes,
        max_text_bytes: int,
        chunks: int,
        last_chunk_at: float,
        usual_gap_s: float,
        until: float,
        /,
    ) -> None: ...
    def disarm(self) -> None: ...
