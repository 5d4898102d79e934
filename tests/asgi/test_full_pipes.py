"""Nothing that we print can hold up serving or exit, and neither can an app that is starting."""

import contextlib
import os
import select
import signal

import pytest

from tests.support.servers import BIN, ProcessServer
from tests.support.waiting import wait_until

APP = """
import asyncio, contextlib, os, pathlib, inferpulse
from tests.support.scripted_app import create_app

@contextlib.asynccontextmanager
async def lifespan(app):
    pathlib.Path("starting").touch()
    if os.environ.get("NEVER_STARTS"):
        await asyncio.Event().wait()
    yield

app = create_app(lifespan=lifespan)
inferpulse.instrument(app).add_check("file", lambda: not os.path.exists("broken"), interval=0.02)
"""
# With uvicorn silent, all that is written is ours.
COMMAND = [BIN / "uvicorn", "served:app", "--port", "{port}", "--log-level", "critical"]


@pytest.fixture(autouse=True)
def _app(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "served.py").write_text(APP)


@pytest.fixture(params=["full", "closed"])
def pipe(request):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"x" * 4096)
    os.set_blocking(writer, True)
    with open(reader) as unread, open(writer, "w") as unwritable:
        if request.param == "closed":
            unread.close()
        yield unwritable


def test_serving_goes_on_and_the_exit_is_clean(tmp_path, pipe):
    streams = {"stdout": pipe} | ({"stderr": pipe} if is_open(pipe) else {})
    settings = {"console": "on", "export_interval": "20ms", "export_timeout": 1}
    with ProcessServer(COMMAND, tmp_path, streams=streams, **settings) as server:
        server.wait_until_ready()
        (tmp_path / "broken").touch()
        wait_until(lambda: server.health()[0] == 503)
        (tmp_path / "broken").unlink()
        wait_until(lambda: server.health()[0] == 200)
        assert server.post().status_code == 200
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0


def is_open(pipe):
    """Whether it still has a reader. Python itself exits with 120 if stderr has none."""
    poller = select.poll()
    poller.register(pipe, select.POLLERR)
    return not poller.poll(0)


def test_sigterm_ends_an_app_that_never_finishes_starting(tmp_path):
    with ProcessServer(COMMAND, tmp_path, env={"NEVER_STARTS": "1"}, drain_timeout=0) as server:
        wait_until((tmp_path / "starting").exists, 120)
        server.terminate()
        assert server.process.wait(60) == 1
    assert "the app was still starting 5 s after it was told to stop" in server.log
