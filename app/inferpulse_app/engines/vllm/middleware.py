"""The middleware as `inferpulse serve` installs it: it also says how to try the server."""

import asyncio
import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from inferpulse import Event, Middleware
from inferpulse.asgi.middleware import Ready


class ServedMiddleware(Middleware):
    # vLLM builds the instance and exits with 0 whatever happened, so the launcher looks here.
    engine_died = False

    def _on_ready(self, ready: Ready) -> None:
        ready.bus.consume(["fatal_native_failure"], _note_engine_death)
        state = ready.scope["app"].state
        if getattr(state.engine_client.engine_core, "client_index", 0) == 0:
            banner = _banner(self.pulse.config.pulse_path, ready.token_file, state.args)
            self._banner = asyncio.create_task(_print_banner(state.server, banner))


def _note_engine_death(event: Event) -> None:
    ServedMiddleware.engine_died = True


async def _print_banner(server: Any, banner: str) -> None:
    while not server.started:  # noqa: ASYNC110 - uvicorn has no event for this
        await asyncio.sleep(0.02)
    click.echo(banner, err=True)


def _banner(pulse_path: str, token_file: Path | None, args: Any) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host, args.host)
    scheme = "https" if args.ssl_certfile else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{args.port}"
    curl, tool = "curl -s", _own_command()
    where = "" if url == "http://127.0.0.1:8000" else f" --url {url}"
    watch = f"{tool} tail{where}\n  {url}{pulse_path}/ in a browser, with the token in "
    watch += str(token_file or "INFERPULSE_ADMIN_TOKEN")
    explain = f"{tool} explain{where} hello"
    if args.uds:  # which neither our commands nor a browser can reach
        url, curl = f"{scheme}://localhost", f"curl -sN --unix-socket {shlex.quote(args.uds)}"
        token = (
            f"$(cat {shlex.quote(str(token_file))})" if token_file else "$INFERPULSE_ADMIN_TOKEN"
        )
        admin = f'{curl} -H "Authorization: Bearer {token}" {url}{pulse_path}'
        watch, explain = f"{admin}/events", f"{admin}/requests/hello"
    model = (args.served_model_name or [args.model])[0]
    message = {"role": "user", "content": "Name three rivers."}
    body = json.dumps({"model": model, "messages": [message], "max_tokens": 40})
    on_cpu = " on the CPU worker (no GPU was found)" if _on_cpu_worker() else ""
    key = " -H 'Authorization: Bearer YOUR_API_KEY'" if args.api_key else ""
    return (
        f"\ninferpulse is serving {model} at {url}{on_cpu}.\n\n"
        f"Watch it live:\n  {watch}\n\n"
        f"Send a request:\n  {curl} {url}/v1/chat/completions -H 'X-Request-Id: hello'{key} \\\n"
        f"    -H 'Content-Type: application/json' -d {shlex.quote(body)}\n\n"
        f"See where its time went:\n  {explain}\n"
    )


def _on_cpu_worker() -> bool:
    from vllm.platforms import current_platform

    return getattr(type(current_platform), "is_inferpulse_fallback", False)


def _own_command() -> str:
    """As another terminal must type it: after `make run`, it is not on the PATH."""
    script = Path(sys.executable).with_name("inferpulse")
    on_path = shutil.which("inferpulse") == str(script)
    return shlex.quote(str(script)) if script.exists() and not on_path else "inferpulse"
