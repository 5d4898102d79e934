"""The wheel is pure Python, and holds all that the package reads."""

import subprocess
import sys
import zipfile

from tests.support.servers import ROOT


def test_the_wheel_is_built_with_no_compiler_and_imports(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.endswith("py3-none-any.whl")
    with zipfile.ZipFile(wheel) as files:
        files.extractall(tmp_path)
    code = "import inferpulse; print(inferpulse.__file__)"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert found.strip() == str(tmp_path / "inferpulse/__init__.py")
    assert list(tmp_path.glob("inferpulse/**/index.html"))
