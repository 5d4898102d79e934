import pytest


def installed_files(command):
    (packages,) = command.parents[1].glob("lib/*/site-packages")
    patterns = ("inferpulse/**/*", "inferpulse_app/**/*", "*.dist-info/entry_points.txt")
    paths = [path for pattern in patterns for path in packages.glob(pattern) if path.is_file()]
    return {p.relative_to(packages): p.read_bytes() for p in paths if p.suffix != ".pyc"}


@pytest.mark.system("git")
def test_an_install_from_git_is_the_wheel_that_vllm_is_tested_with(
    installed_from_git, installed_from_wheel
):
    assert installed_files(installed_from_git) == installed_files(installed_from_wheel) != {}
