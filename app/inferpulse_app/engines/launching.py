"""What `inferpulse serve` does for every engine."""

import os
import socket
from importlib import util

import click

from inferpulse import Config, ConfigError
from inferpulse.parsing.environment import read_environment
from inferpulse.server.http import servers
from inferpulse.server.http.tenant_source import first_tenants
from inferpulse_app.engines import launchers

# Longer than a proxy keeps an idle connection, so that it never reuses one that we have closed.
KEEP_ALIVE_S = 120


def is_installed(package: str) -> bool:
    return util.find_spec(package) is not None


def read_config() -> Config:
    """A bad setting ends the command with its message, and no traceback."""
    try:
        first_tenants(config := Config())  # before the model is loaded
        return config
    except ConfigError as error:
        raise click.ClickException(str(error)) from None


def prepare(title: str, package: str) -> Config:
    """Turns the hooks on, and checks the settings and that the engine is there."""
    if "engine_hooks" not in read_environment():
        os.environ["INFERPULSE_ENGINE_HOOKS"] = "1"
    config = read_config()
    if not is_installed(package):
        others = [name for name, one in launchers().items() if is_installed(one.PACKAGE)]
        instead = f", or pass --engine {others[0]}" if others else ""
        raise click.ClickException(
            f"{title} is not installed. Install inferpulse's `{package}` extra{instead}."
        )
    say(f"starting {title}; the first run also downloads the model")
    return config


def refuse_bypass(mode: str, instead: str) -> click.ClickException:
    return click.ClickException(
        f"{mode}, so no request would pass through inferpulse. Leave it out, or {instead}."
    )


def listen(host: str, port: int) -> socket.socket:
    if not host.strip("[]"):  # to the kernel, that would mean every address
        raise click.ClickException("Bad value for --host: expected an address, such as 0.0.0.0.")
    try:
        return servers.listen(host, port)
    except OSError as error:
        raise click.ClickException(str(error)) from None


def say(message: str) -> None:
    click.echo(f"inferpulse: {message}", err=True)
