"""Real SGLang under 64 streams, stock and with every hook on. A second stock shows the noise."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.streaming_load import STEP_MS, Comparison
from tests.support.sglang_server import (
    PLAIN_COMMAND,
    PLAIN_ENV,
    SCRIPTED,
    SCRIPTED_ENV,
    SglangServer,
    model_folder,
    serve_command,
)

FLAGS = (
    *(*SCRIPTED, "--context-length", 1024, "--max-running-requests", 128),
    # An idle scheduler would otherwise take a core from the server whose turn it is.
    *("--max-total-tokens", 65_536, "--log-level", "warning", "--sleep-on-idle"),
)


def start(stack: ExitStack, *, is_stock: bool) -> SglangServer:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    env = {**SCRIPTED_ENV, "SCRIPTED_WORKER_DIR": "", "SCRIPTED_STEP_MS": str(STEP_MS)}
    if is_stock:
        command, env = [*PLAIN_COMMAND, model_folder(), *FLAGS], {**env, **PLAIN_ENV}
    else:
        command = serve_command(*FLAGS)
    return stack.enter_context(SglangServer(command, folder, env=env, strict=0, console="off"))


def run() -> None:
    with ExitStack() as stack:
        names = "stock", "inferpulse", "stock again"
        comparison = Comparison({name: start(stack, is_stock="stock" in name) for name in names})
    comparison.show_service()
    comparison.show_cpu("the HTTP process", "server", 1.06)
    comparison.show_companion(None)
    comparison.show_cpu("the scheduler and the detokenizer", "engine", None)
