"""Options and error handling shared by the operator commands."""

import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from inferpulse_app.exits import CommandError, Exit, print_error

DEFAULT_URL = "http://127.0.0.1:8000"
URL_HELP = f"The node, as a URL or host:port. Add the path of a moved pulse_path.  [{DEFAULT_URL}]"

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def _only_url(ctx: click.Context, option: click.Parameter, urls: tuple[str, ...]) -> str | None:
    if len(set(urls)) > 1:  # click would silently keep the last
        raise click.UsageError("This command takes one --url.")
    return urls[0] if urls else None


def _tenant_name(ctx: click.Context, option: click.Parameter, name: str | None) -> str | None:
    if name is not None and not name.strip():  # it would silently match every tenant
        raise click.UsageError("The name after --tenant is empty.")
    return name and _valid_text(name)


url_option = click.option("--url", multiple=True, callback=_only_url, metavar="URL", help=URL_HELP)
urls_option = click.option(
    "--url", "urls", multiple=True, metavar="URL", help=f"{URL_HELP} Repeatable."
)
replicas_option = click.option(
    "--url",
    "urls",
    multiple=True,
    metavar="URL",
    help=f"{URL_HELP} Repeatable, and a name stands for every replica that it resolves to.",
)
since_option = click.option(
    "--since",
    metavar="TIME",
    help="Only requests received from then on: an age (2h), a local time (22:00, yesterday), "
    "a month (2027-01, last month), ISO 8601, or Unix seconds.",
)
until_option = click.option("--until", metavar="TIME", help="Only requests received before then.")
token_file_option = click.option(
    "--token-file",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Holds the admin token. Otherwise INFERPULSE_ADMIN_TOKEN is used, or on loopback the "
    "generated one.",
)
tenant_option = click.option(
    "--tenant", callback=_tenant_name, metavar="NAME", help="Only this tenant's requests."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
limit_option = click.option(
    "--limit",
    type=click.IntRange(1, 1000),
    default=5,
    metavar="N",
    show_default=True,
    help="Entries in each list.",
)


def file_option(what: str) -> Callable[[F], F]:
    return click.option(
        "--file",
        "files",
        type=click.Path(path_type=Path, readable=False),
        multiple=True,
        metavar="PATH",
        help=f"Read {what}. Repeatable, also with --url, and a folder may hold state folders.",
    )


class OperatorCommand(click.Command):
    """Its callback returns the exit code, or raises `CommandError`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            _exit(Exit.USAGE, f"{error.format_message()} See `{ctx.command_path} --help`.")

    def invoke(self, ctx: click.Context) -> NoReturn:
        # stdout is None if the caller closed it, and the command must still run.
        sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        try:
            code = super().invoke(ctx)
            sys.stdout.flush()
        except CommandError as failure:
            _exit(failure.code, failure.message)
        except KeyboardInterrupt:
            _exit(Exit.INTERRUPTED)
        except BrokenPipeError:
            _discard_output()
            _exit(Exit.PIPE_CLOSED)
        except Exception as error:
            if isinstance(error, OSError):  # such as a full disk under stdout
                _discard_output()
            _exit(Exit.UNEXPECTED, f"unexpected {type(error).__name__}: {error}")
        _exit(code)


def parse_option(name: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        message = f"Bad value {text[:80]!r} for {name}: expected {error}."
        raise CommandError(Exit.USAGE, message) from None


def write_output(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise CommandError(Exit.USAGE, f"{path} cannot be written: {error.strerror}.") from None


def parse_duration_option(name: str, text: str, *, shortest: float = 0) -> float:
    from inferpulse.parsing.values import parse_duration

    seconds = parse_option(name, text, parse_duration)
    if seconds < shortest:
        raise CommandError(Exit.USAGE, f"Bad value {text!r} for {name}: the least is {shortest} s.")
    return seconds


def check_id(text: str, what: str = "request id") -> str:
    if not text.strip():
        raise CommandError(Exit.USAGE, f"The {what} is empty.")
    return _valid_text(text)


def _valid_text(text: str) -> str:
    """Bytes of an argument that are not UTF-8 could not be put in a query."""
    return text.strip().encode(errors="replace").decode()


def _exit(code: Exit, message: str | None = None) -> NoReturn:
    if message:
        print_error(message)
    raise click.exceptions.Exit(int(code))


def _discard_output() -> None:
    """Python flushes stdout as it exits, and would report the same error again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
