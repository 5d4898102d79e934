"""The middleware as `inferpulse serve` installs it: it also says how to try the server."""

import asyncio
import sys
from typing import Any

from inferpulse import Middleware
from inferpulse.common.streams import write_or_drop
from inferpulse.engines.startup import note_serving
from inferpulse.schema.conditions import Health
from inferpulse.server.http.middleware import Ready
from inferpulse_app.engines.banner import Served, banner


class ServedMiddleware(Middleware):
    # vLLM builds the instance and exits with 0 whatever happened, so the launcher looks here.
    engine_died = False

    def _on_ready(self, ready: Ready) -> None:
        note_serving()
        ready.availability.on_change(_note_engine_death)
        state = ready.scope["app"].state
        if getattr(state.engine_client.engine_core, "client_index", 0) == 0:
            text = banner(served_from(state.args), self.pulse.config.pulse_path, ready.token_file)
            self._banner = asyncio.create_task(_print_banner(getattr(state, "server", None), text))


def _note_engine_death(health: Health) -> None:
    ServedMiddleware.engine_died |= "engine_dead" in health.reasons


async def _print_banner(server: Any, text: str) -> None:
    while server and not server.started:  # noqa: ASYNC110 - uvicorn has no event for this
        await asyncio.sleep(0.02)
    write_or_drop(sys.stderr, f"{text}\n")


def served_from(args: Any) -> Served:
    from vllm.platforms import current_platform

    return Served(
        (args.served_model_name or [args.model])[0],
        args.host,
        args.port,
        uses_tls=bool(args.ssl_certfile),
        needs_api_key=bool(args.api_key),
        on_cpu=getattr(type(current_platform), "is_inferpulse_fallback", False),
        unix_socket=args.uds,
    )
