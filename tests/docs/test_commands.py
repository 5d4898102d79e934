"""Every command of every shell block, and the `inferpulse` commands named in the text."""

import contextlib
import re

import opentelemetry.environment_variables
import opentelemetry.sdk.environment_variables
import pytest

import inferpulse
from inferpulse.config import unknown_variables
from inferpulse_app.cli import main
from tests.docs import dry_runs, pages
from tests.docs.shell import LANGUAGES, commands_of
from tests.docs.terminal import Terminal

SHELL_BLOCKS = [block for block in pages.blocks() if block.language in LANGUAGES]
# Phoenix cannot be installed beside our OpenTelemetry, so there is nothing to hold this against.
# tests/vllm runs vLLM's own command, whose variables are checked here.
UNCHECKED = [["phoenix", "serve"], ["vllm", "serve", "MODEL"]]
SYSTEM_PROGRAMS = {"curl", "docker-compose", "helm", "llama-server"}


@pytest.fixture
def terminal(serve, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as resources:
        yield Terminal(serve, tmp_path, resources)


def check_variables(variables):
    standard = dir(opentelemetry.environment_variables) + dir(
        opentelemetry.sdk.environment_variables
    )
    assert {name for name in variables if name.startswith("OTEL_")} <= set(standard)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        inferpulse.Config()
        assert not unknown_variables()


def with_its_programs(block):
    """Of `docker`'s commands, only `compose` is checked by a real program."""
    names = {
        "docker-compose" if command.words[:2] == ["docker", "compose"] else command.words[0]
        for command in commands_of(block)
    }
    marks = [pytest.mark.system(name) for name in names & SYSTEM_PROGRAMS]
    return pytest.param(block, id=block.place, marks=marks)


@pytest.mark.parametrize("shell_block", [with_its_programs(block) for block in SHELL_BLOCKS])
def test_the_commands_of_a_block_work(shell_block, terminal):
    checks = {
        "inferpulse": terminal.inferpulse,
        "curl": terminal.curl,
        "echo": terminal.echo,
        "llama-server": terminal.llama_server,
        "docker": dry_runs.docker,
        "helm": dry_runs.helm,
        "make": dry_runs.make,
        "pip": dry_runs.pip,
    }
    for command in commands_of(shell_block):
        check_variables(command.variables)
        if command.words not in UNCHECKED:
            assert command.words[0] in checks, f"nothing checks `{command.line}`"
            checks[command.words[0]](command)


def test_the_commands_and_flags_named_in_the_text_exist():
    named = [
        (page, *command[1].split())
        for page in pages.PAGES
        for token in pages.inline_tokens(page)
        if token.type == "code_inline"
        if (command := re.match(r"(?:kubectl exec .* -- )?inferpulse (\w.*)", token.content))
    ]
    assert named
    for page, name, *words in named:
        assert name in main.commands, page
        known = {flag for parameter in main.commands[name].params for flag in parameter.opts}
        flags = {word for word in words if word.startswith("-")}
        assert name == "serve" or flags <= known, page  # `serve` hands its flags to vLLM
