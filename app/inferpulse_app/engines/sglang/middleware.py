"""The middleware as `inferpulse serve` installs it: it also says how to try the server."""

import os
import sys

from inferpulse import Event
from inferpulse.common.streams import write_or_drop
from inferpulse.engines.sglang.description import CPU_FALLBACK_VARIABLE
from inferpulse.engines.sglang.middleware import SglangMiddleware
from inferpulse.engines.startup import note_serving
from inferpulse.server.http.middleware import Ready
from inferpulse_app.engines.banner import Served, banner


class ServedMiddleware(SglangMiddleware):
    def _on_ready(self, ready: Ready) -> None:
        from sglang.srt.runtime_context import get_serving

        serving = get_serving()
        served = Served(
            serving.served_model_name,
            serving.host,
            serving.port,
            uses_tls=bool(serving.ssl_certfile),
            needs_api_key=bool(serving.api_key),
            on_cpu=CPU_FALLBACK_VARIABLE in os.environ,
        )
        text = banner(served, self.pulse.config.pulse_path, ready.token_file)

        def print_once(event: Event) -> None:
            unsubscribe()
            note_serving()
            write_or_drop(sys.stderr, f"{text}\n")

        # SGLang warms up after it has begun to listen.
        unsubscribe = self.pulse.subscribe(print_once, ["node_accepting_requests"])
