import os
import signal

import pynvml
import pytest
from hypothesis import settings

import inferpulse
from inferpulse.testing import ManualClock, capture_events
from tests.support import fake_nvml
from tests.support.client import TOKEN
from tests.support.collector import Collector
from tests.support.inside import companion_of, server_of
from tests.support.scripted_app import create_app
from tests.support.servers import ThreadServer
from tests.support.waiting import wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
for name in [name for name in os.environ if name.upper().startswith(("INFERPULSE_", "OTEL_"))]:
    del os.environ[name]
# A node with no lifespan is never stopped, and would print into a later test's captured output.
os.environ["INFERPULSE_CONSOLE"] = "off"
# A shell's background job ignores these, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Side by side, a folder stays in one process, since its tests share servers."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.fixture(autouse=True)
def _private_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state-home"))


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture(scope="session")
def fake_nvml_library(tmp_path_factory):
    return fake_nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def fake_driver(fake_nvml_library, monkeypatch):
    """The real pynvml over a fake driver. Ask for it before `serve`, so that it outlives that."""
    driver = fake_nvml.FakeDriver(fake_nvml_library)
    monkeypatch.setattr(pynvml, "nvmlLib", driver.library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield driver
    driver.set(blocked=0)
    wait_until(lambda: driver.get("references") == 0, what="one NVML shutdown for each init")


@pytest.fixture
def collector(request):
    """Over HTTP, unless parametrised. Ask for it before `serve`, so that it outlives that."""
    collector = Collector(getattr(request, "param", "http")).listen()
    yield collector
    collector.close()


@pytest.fixture
def serve():
    """Starts an app under uvicorn, wrapped unless it already is. Keywords are settings.

    The result has `pulse` and `events`. The test fails if inferpulse hit an error of its own.
    """
    servers = []

    def start(app=None, *, clock=None, uvicorn=None, expect_errors=False, prepare=None, **values):
        app = create_app() if app is None else app
        if isinstance(app, inferpulse.Middleware):
            pulse = app.pulse
        else:
            config = inferpulse.Config(**{"admin_token": TOKEN, "strict": True, **values})
            if hasattr(app, "user_middleware"):
                pulse = inferpulse.instrument(app, config, clock=clock)
            else:
                app = inferpulse.Middleware(app, config, clock=clock)
                pulse = app.pulse
        if prepare:
            prepare(pulse)
        capture = capture_events(pulse)
        events, errors = capture.__enter__(), [server_of(pulse).errors, companion_of(pulse).errors]
        server = ThreadServer(app, **(uvicorn or {}))
        server.pulse, server.events, server.capture = pulse, events, capture
        servers.append((server, [] if expect_errors else errors))
        return server

    yield start
    for server, errors in servers:
        server.close()
        assert not [one.counts for one in errors if one.counts]
