"""The TCP port that answers HAProxy's agent checks."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from inferpulse.common.notices import Notices

REBIND_INTERVAL_S = 1.0


async def serve_agent(
    host: str,
    port: int,
    reply: Callable[[], bytes],
    notices: Notices,
    is_first: Callable[[], bool],
) -> None:
    """Runs until cancelled, and holds the port while it is this worker's turn. A port that cannot
    be bound is a warning, and is tried again."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, TimeoutError):
            writer.write(reply())
            writer.write_eof()
            # Closing with an `agent-send` string unread would reset the connection.
            await asyncio.wait_for(reader.read(1024), 1)
        writer.close()

    server = None
    try:
        while True:
            if not is_first():
                notices.clear("agent_port", "node")
                if server is not None:
                    server.close()
                server = None
            elif server is None:
                try:
                    server = await asyncio.start_server(answer, host, port)
                except (OSError, UnicodeError) as error:
                    message = f"cannot listen on agent_port {host}:{port}: {error}"
                    notices.warn("agent_port", message, "node")
                else:
                    notices.clear("agent_port", "node")
            await asyncio.sleep(REBIND_INTERVAL_S)
    finally:
        if server is not None:
            server.close()
