"""Commands that need an engine, a cluster, a download or minutes: parsed, or held against what
exists. tests/deployment and tests/vllm run the images and `inferpulse serve` for real."""

import argparse
import json
import os
import re
import shlex
import tomllib

import click
from packaging.requirements import Requirement

import inferpulse
from inferpulse_app.cli import main
from tests.deployment.programs import DOCKER, run
from tests.support.servers import ROOT


def parse_ours(name, *arguments):
    """By the command's own parser, which stops at an unknown flag or a bad value."""
    group = click.Context(main, **main.context_settings)
    return main.commands[name].make_context(name, list(arguments), group).params


def serve(command):
    (model,) = parse_ours(*command.words[1:])["arguments"]  # vLLM's flags would need its parser
    assert not model.startswith("-")


def make(command):
    makefile = (ROOT / "Makefile").read_text()
    for word in command.words[1:]:
        name, is_variable, _ = word.partition("=")
        assert re.search(rf"\$\({name}\)" if is_variable else rf"(?m)^{name}:", makefile), word


def pip(command):
    _, action, *wanted = command.words
    assert action == "install"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for text in wanted:
        requirement = Requirement(re.sub(r"^\.", "inferpulse", text))
        assert requirement.name != "inferpulse" or requirement.extras <= extras.keys()


def helm(command):
    _, action, *arguments = command.words
    assert action == "install"
    rendered = run("helm", "template", *arguments, cwd=ROOT)
    for setting in (word for word in arguments if "=" in word):
        assert setting.partition("=")[2] in rendered, setting


def docker(command):
    _, action, *arguments = command.words
    {"build": _build, "run": _run, "exec": _exec, "compose": _compose}[action](command, arguments)


def _options(arguments, switches, with_value):
    parser = argparse.ArgumentParser("docker", allow_abbrev=False)
    for flag in switches.split():
        parser.add_argument(flag, action="store_true")
    for flag in with_value.split():
        parser.add_argument(flag, action="append", default=[])
    parser.add_argument("target")
    parser.add_argument("rest", nargs=argparse.REMAINDER)
    return parser.parse_args(arguments)


def _dockerfile_of(image):
    kind = re.fullmatch(rf"inferpulse-(\w+):{re.escape(inferpulse.__version__)}", image)
    assert kind, f"{image} is not an image of this release"
    return DOCKER / f"Dockerfile.{kind[1]}"


def _build(command, arguments):
    options = _options(arguments, "", "-f -t")
    assert (options.target, options.rest) == (".", [])
    assert (ROOT / options.f[0]).samefile(_dockerfile_of(options.t[0]))


def _run(command, arguments):
    with_value = "--name --gpus --shm-size --stop-timeout --entrypoint -p -v"
    options = _options(arguments, "--rm", with_value)
    dockerfile = _dockerfile_of(options.target).read_text()

    def said(instruction):
        return re.findall(rf"(?m)^(?:{instruction}) (.*)", dockerfile)

    assert {port.rpartition(":")[2] for port in options.p} <= set(said("EXPOSE"))
    assert {volume.partition(":")[2] for volume in options.v} <= set(said("VOLUME|WORKDIR"))
    notice = re.search(r"INFERPULSE_DRAIN_NOTICE=(\d+)", dockerfile)[1]
    for seconds in options.stop_timeout:
        assert int(seconds) > inferpulse.Config(drain_notice=notice).exit_budget
    entry, *first = options.entrypoint or json.loads(said("ENTRYPOINT")[0])
    assert entry in ("inferpulse", "inferpulse-entrypoint")
    parse_ours(*first, *options.rest)


def _exec(command, arguments):
    program, *rest = _options(arguments, "-i -t", "").rest
    assert program == "inferpulse"
    parse_ours(*rest)


def _compose(command, arguments):
    *flags, action = arguments
    assert action == "up"
    environment = {"PATH": os.environ["PATH"], **command.variables}
    config = run("docker-compose", *flags, "config", "--format=json", cwd=ROOT, env=environment)
    server = json.loads(config)["services"][flags[flags.index("--profile") + 1]]
    for value in command.variables.values():
        assert set(shlex.split(value)) <= set(server["command"]), value
