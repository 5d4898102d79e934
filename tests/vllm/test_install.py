import pytest


def installed_files(command):
    (packages,) = command.parents[1].glob("lib/*/site-packages")
    patterns = ("inferpulse/**/*", "inferpulse_app/**/*", "*.dist-info/entry_points.txt")
    paths = [path for pattern in patterns for path in packages.glob(pattern) if path.is_file()]
    # A compiled module holds the path that it was built in, so only its name is compared.
    return {
        path.relative_to(packages): None if path.suffix == ".so" else path.read_bytes()
        for path in paths
        if path.suffix != ".pyc"
    }


@pytest.mark.system("git")
def test_an_install_from_git_is_the_wheel_that_vllm_is_tested_with(
    installed_from_git, installed_from_wheel
):
    assert installed_files(installed_from_git) == installed_files(installed_from_wheel) != {}
