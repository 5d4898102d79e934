import os
import signal
import subprocess
import sys
from importlib.metadata import distribution

import pytest

from inferpulse.companion.store.incident_files import read_incident
from tests.support.servers import BIN
from tests.support.vllm_server import VllmServer


def serve(*arguments, **env):
    command = [BIN / "inferpulse", "serve", *arguments]
    return subprocess.run(
        command, env={**os.environ, **env}, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["m", "--grpc"], {}, "or set INFERPULSE_ADMIN_PORT to watch the engine alone"),
        (["m", "--headless"], {}, "use plain `INFERPULSE_ENGINE_HOOKS=1 vllm serve --headless`"),
        (["m", "--data-parallel-multi-port-external-lb"], {}, "stops every rank at the first 503"),
        (["m"], {"INFERPULSE_MAX_QUEUE": "lots"}, "'lots' for INFERPULSE_MAX_QUEUE"),
        (["m"], {"INFERPULSE_CPU_FALLBACK": "off", "CUDA_VISIBLE_DEVICES": ""}, "no accelerator"),
        ([], {}, "Name a model"),
    ],
)
def test_serve_refuses_with_the_reason(tmp_path, arguments, env, message):
    result = serve(*arguments, **env, INFERPULSE_STATE_DIR=str(tmp_path))
    incidents = [read_incident(path) for path in tmp_path.glob("incidents/*.json")]
    assert [one["cause"] for one in incidents] == ["startup_failed"] * bool(arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_bypassing_mode_in_a_config_file_is_refused_too(tmp_path):
    (tmp_path / "vllm.yaml").write_text("headless: true\n")
    command = [BIN / "inferpulse", "serve", "m", "--config", tmp_path / "vllm.yaml"]
    with VllmServer(command, tmp_path, preloaded=True) as server:
        assert server.process.wait(60) != 0
        assert "--headless starts no API server" in server.log


def test_installed_but_not_enabled_the_plugins_touch_nothing():
    script = """
import sys
from importlib.metadata import entry_points
for group in ("vllm.general_plugins", "vllm.platform_plugins"):
    assert entry_points(group=group)["inferpulse"].load()() is None
assert "vllm" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_under_plain_vllm_a_supervised_rank_stops_itself_with_the_reason():
    script = """
import multiprocessing
from inferpulse.engines.vllm.supervisor import refuse_if_supervised
refuse_if_supervised()
print("alone, it goes on", flush=True)
multiprocessing.current_process().name = "APIServer_DPRank_1"
refuse_if_supervised()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("alone, it goes on\n", -signal.SIGINT)
    assert "stops every rank at the first 503" in result.stderr
    supervisor = distribution("vllm").locate_file("vllm/entrypoints/launchers/dp_supervisor.py")
    assert 'name=f"APIServer_DPRank_{' in supervisor.read_text()


def test_an_engine_core_on_ray_is_told_to_hook_its_scheduler():
    script = """
import os
from inferpulse.engines.vllm.plugin import register
from vllm.ray.ray_env import get_env_vars_to_copy
register()
assert {"INFERPULSE_ENGINE_HOOKS", "MINE"} <= get_env_vars_to_copy() & os.environ.keys()
"""
    env = {"INFERPULSE_ENGINE_HOOKS": "on", "MINE": "1", "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY": "MINE"}
    subprocess.run([sys.executable, "-c", script], env={**os.environ, **env}, check=True)
