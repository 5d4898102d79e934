import json
import os
import subprocess
import sys

import pytest

from tests.support.servers import BIN
from tests.support.sglang_server import SGLANG_BIN


def run(folder, *arguments, **env):
    command = [folder / "inferpulse", *arguments]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **env}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("folder", "arguments", "env", "message"),
    [
        (BIN, ["m", "--engine", "tgi"], {}, "--engine must be vllm or sglang, not 'tgi'"),
        (BIN, ["m", "--engine"], {}, "--engine must be vllm or sglang, not ''"),
        (BIN, ["m", "--engine=SGLang"], {}, "`sglang` extra, or pass --engine vllm"),
        (BIN, ["--engine", "sglang"], {}, "Name a model"),
        (BIN, ["--engine", "sglang", "m"], {"SGLANG_RUST_SERVER": "1"}, "whose request it is"),
        (
            SGLANG_BIN,
            ["m", "--engine", "sglang"],
            {"INFERPULSE_CPU_FALLBACK": "off"},
            "SGLang found no accelerator",
        ),
    ],
)
def test_serve_refuses_with_the_reason(folder, arguments, env, message):
    result = run(folder, "serve", *arguments, **env)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_installed_but_not_enabled_the_plugin_touches_nothing():
    script = """
import os, sys
from importlib.metadata import entry_points
register = entry_points(group="sglang.srt.plugins")["inferpulse"].load()
before = dict(os.environ), list(sys.meta_path)
register()
assert (dict(os.environ), sys.meta_path) == before and "sglang" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_probe_finds_every_target_in_this_sglang():
    command = [SGLANG_BIN / "python", "-m", "inferpulse_app.engines.sglang.hook_probe"]
    env = {**os.environ, "SGLANG_RUST_SERVER": "1"}
    printed = subprocess.run(command, capture_output=True, text=True, check=True, env=env).stdout
    found = json.loads(printed.splitlines()[-1])["result"]
    assert (found["hooks"], found["missing"]) == ("scheduler", [])
    assert found["front_end"] == [
        ["warn", "SGLang takes its Rust server, which needs INFERPULSE_ADMIN_PORT"]
    ]


def test_doctor_says_when_the_plugin_is_not_allowed(serve):
    result = run(SGLANG_BIN, "doctor", "--json", "--url", serve().url, SGLANG_PLUGINS="other")
    report = json.loads(result.stdout)
    assert report["versions"]["sglang"]
    assert any("SGLANG_PLUGINS lacks inferpulse" in one["detail"] for one in report["checks"])
