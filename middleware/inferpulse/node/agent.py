"""The TCP port that answers HAProxy's agent checks."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from inferpulse.events.notices import Notices

REBIND_INTERVAL_S = 2.0


async def serve_agent(host: str, port: int, reply: Callable[[], bytes], notices: Notices) -> None:
    """Runs until cancelled. A port that cannot be bound is a warning, and is tried again."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, TimeoutError):
            writer.write(reply())
            writer.write_eof()
            # Closing with an `agent-send` string unread would reset the connection.
            await asyncio.wait_for(reader.read(1024), 1)
        writer.close()

    while True:
        try:
            server = await asyncio.start_server(answer, host, port)
            break
        except (OSError, UnicodeError) as error:
            notices.warn(
                "agent_port", f"cannot listen on agent_port {host}:{port}: {error}", "node"
            )
            await asyncio.sleep(REBIND_INTERVAL_S)
    notices.clear("agent_port", "node")
    try:
        await asyncio.Event().wait()
    finally:
        server.close()
