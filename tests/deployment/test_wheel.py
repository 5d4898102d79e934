"""The wheel has the compiled part if there is a compiler, and works either way."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.servers import ROOT

WHICH_WRAPPER = (
    "from inferpulse.asgi import exchange as e; print(e.__file__, e.SendWrapper.__name__)"
)


@pytest.mark.parametrize(
    ("compiler", "wrapper"),
    [
        pytest.param("gcc", "CompiledSendWrapper", marks=pytest.mark.system("gcc")),
        ("no-such-compiler", "SendWrapper"),
    ],
)
def test_the_wheel_is_built_and_imports(tmp_path, compiler, wrapper):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, env={**os.environ, "CC": compiler}, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.endswith("py3-none-any.whl") == (wrapper == "SendWrapper")
    with zipfile.ZipFile(wheel) as files:
        files.extractall(tmp_path)
    found = subprocess.check_output([sys.executable, "-c", WHICH_WRAPPER], cwd=tmp_path, text=True)
    assert found.split() == [str(tmp_path / "inferpulse/asgi/exchange.py"), wrapper]
