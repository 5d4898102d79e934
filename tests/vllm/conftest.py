import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.servers import ROOT

UV = ROOT / ".tools/bin/uv"


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="session")
def source_repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-qm", "Test", cwd=folder)
    return folder


def install(requirement, folder):
    """Into a new environment outside the checkout, which borrows this one's vLLM."""
    run(UV, "venv", "-q", "--python", sys.executable, folder)
    python = folder / "bin/python"
    run(UV, "pip", "install", "--python", python, "--no-deps", "--compile-bytecode", requirement)
    (site_packages,) = folder.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import inferpulse; print(inferpulse.__file__)", cwd=folder)
    assert (Path(where.strip()).parent / "py.typed").is_relative_to(folder)
    assert (site_packages / "inferpulse/py.typed").exists()
    return folder / "bin/inferpulse"


@pytest.fixture(scope="session")
def installed_from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    (wheel,) = folder.glob("*.whl")
    return install(wheel, folder / "env")


@pytest.fixture(scope="session")
def installed_from_git(source_repository, tmp_path_factory):
    return install(f"git+{source_repository.as_uri()}", tmp_path_factory.mktemp("git") / "env")
