import math
import subprocess
import sys

import pytest

from inferpulse import Config, ConfigError
from inferpulse.config import unknown_variables
from tests.support.servers import UVICORN, ProcessServer
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("variable", "typed", "expected"),
    [
        ("INFERPULSE_STALL_TIMEOUT", "90", 90),
        ("INFERPULSE_STALL_TIMEOUT", " 500ms\r", 0.5),
        ("INFERPULSE_STALL_TIMEOUT", '"2 M"', 120),
        ("inferpulse_stall_timeout", "1.5s", 1.5),
        ("INFERPULSE_STALL_TIMEOUT", "", 60),
        ("INFERPULSE_STALL_TIMEOUT", "''", 60),
        ("INFERPULSE_STALL_TIMEOUT", "1m30s", 90),
        ("INFERPULSE_STALL_TIMEOUT", "1d 1h 1 min", 90060),
        ("INFERPULSE_STALL_TIMEOUT", "none", math.inf),
        ("INFERPULSE_DRAIN_TIMEOUT", "Off", math.inf),
        ("INFERPULSE_DRAIN_NOTICE", "none", 0),
        ("INFERPULSE_UNREADY_ON", "none", ()),
        ("INFERPULSE_INFERENCE_PATHS", "NULL", ()),
        ("INFERPULSE_XID_ACTIONS", "none", {}),
        ("INFERPULSE_ADMIN_TOKEN", "none", None),
        ("INFERPULSE_ADMIN_TOKEN", "Off", None),
        ("INFERPULSE_QUEUE_TIMEOUT", "None", None),
        ("INFERPULSE_MAX_CONCURRENT", " '8' ", 8),
        ("INFERPULSE_MAX_KV_USAGE", "95%", 0.95),
        ("INFERPULSE_STRICT", "Yes", True),
        ("INFERPULSE_HANDLE_SIGNALS", "FALSE", "off"),
        ("INFERPULSE_INFERENCE_PATHS", "/a/, /b", ("/a", "/b")),
        ("INFERPULSE_INFERENCE_PATHS", '["/a", "/b"]', ("/a", "/b")),
        ("INFERPULSE_UNREADY_ON", "Failure-Streak", ("failure_streak",)),
    ],
)
def test_values_are_read_as_people_type_them(monkeypatch, variable, typed, expected):
    monkeypatch.setenv(variable, typed)
    assert getattr(Config(), variable.lower().removeprefix("inferpulse_")) == expected


def test_an_argument_wins_even_when_it_is_none(monkeypatch):
    monkeypatch.setenv("INFERPULSE_MAX_CONCURRENT", "8")
    assert Config(max_concurrent=2).max_concurrent == 2
    assert Config(max_concurrent=None).max_concurrent is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"stall_timeout": "soon"}, "'soon' for stall_timeout: expected seconds, or .* 500ms"),
        ({"stall_timeout": 0}, "above zero"),
        ({"drain_timeout": -1}, "drain_timeout"),
        ({"drain_timeout": float("nan")}, "drain_timeout"),
        ({"max_concurrent": 0}, "max_concurrent: expected a whole number of 1 or more, or none"),
        ({"max_concurrent": True}, "max_concurrent"),
        ({"stall_timeout": "30s1m"}, "such as 500ms, 30s or 1m30s"),
        ({"stall_timeout": "1m30"}, "stall_timeout"),
        ({"stall_timeout": "1.2.3s"}, "stall_timeout"),
        ({"max_queue": "none"}, "none is ambiguous: 0 lets no request wait"),
        ({"max_queue": "1,000"}, "max_queue"),
        ({"max_kv_usage": 90}, "percentage such as 90%"),
        ({"restart_on": "draining"}, "restart_on: expected one of engine_dead"),
        ({"inference_paths": "predict"}, "starts with /"),
        ({"metrics_path": "/health"}, "must differ"),
        ({"max_concurent": 2}, "Unknown setting 'max_concurent'. Did you mean max_concurrent"),
    ],
)
def test_a_bad_value_names_the_setting_and_what_is_allowed(values, message):
    with pytest.raises(ConfigError, match=message):
        Config(**values)


def test_a_bad_variable_is_named_as_a_variable(monkeypatch):
    monkeypatch.setenv("INFERPULSE_DRAIN_NOTICE", "5 weeks")
    with pytest.raises(ConfigError, match="'5 weeks' for INFERPULSE_DRAIN_NOTICE"):
        Config()


def test_a_node_whose_timeouts_are_none_serves_drains_and_stops(tmp_path):
    names = ("stall_timeout", "drain_timeout", "export_timeout", "app_health_timeout")
    with ProcessServer(UVICORN, tmp_path, **dict.fromkeys(names, "none")) as server:
        assert server.wait_until_ready().post().status_code == 200
        server.terminate()
        server.process.wait(30)
    assert "Application shutdown complete" in server.log
    assert "Traceback" not in server.log


def test_a_password_in_the_endpoint_is_never_shown():
    config = Config(export={"endpoint": "https://user:hun@ter2@collector:4318"})
    assert "ter2" not in f"{config!r} {config} {config.export}"
    assert "collector:4318" in repr(config)


def test_the_token_is_never_shown():
    assert "hunter2" not in repr(Config(admin_token="hunter2"))
    with pytest.raises(ConfigError, match="admin_token") as caught:
        Config(admin_token="hunter2 hunter2")
    assert "hunter2" not in str(caught.value)


def test_an_unknown_variable_warns_with_the_nearest_match_but_not_one_from_kubernetes(
    monkeypatch, serve, caplog
):
    monkeypatch.setenv("INFERPULSE_MAX_CONCURENT", "8")
    monkeypatch.setenv("INFERPULSE_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("INFERPULSE_PORT", "tcp://127.0.0.1:80")
    (warning,) = serve().state()["node"]["warnings"].values()
    assert warning.endswith("Did you mean INFERPULSE_MAX_CONCURRENT?")
    wait_until(lambda: warning in caplog.text)


def test_importing_and_wrapping_load_no_engine_and_start_nothing():
    script = """
import sys, threading, inferpulse
inferpulse.Middleware(None).pulse.subscribe(print)
assert not {"vllm", "torch", "prometheus_client"} & set(sys.modules)
assert threading.active_count() == 1
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("link", ["tcp://10.0.0.7:9000", "udp://[fd00::7]:53"])
def test_a_kubernetes_service_link_is_not_a_setting(monkeypatch, link):
    monkeypatch.setenv("INFERPULSE_AGENT_PORT", link)
    monkeypatch.setenv("INFERPULSE_AGENT_SERVICE_HOST", "10.0.0.7")
    monkeypatch.setenv("INFERPULSE_AGENT_PORT_9000_TCP_PROTO", "tcp")
    assert (Config().agent_port, unknown_variables()) == (None, {})
