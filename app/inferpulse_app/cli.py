"""The `inferpulse` command."""

import click

from inferpulse_app.commands.cache import cache
from inferpulse_app.commands.compare import compare
from inferpulse_app.commands.doctor import doctor
from inferpulse_app.commands.drain import drain
from inferpulse_app.commands.explain import explain
from inferpulse_app.commands.plan import plan
from inferpulse_app.commands.proxy import proxy
from inferpulse_app.commands.report import report
from inferpulse_app.commands.resume import resume
from inferpulse_app.commands.serve import serve
from inferpulse_app.commands.tail import tail
from inferpulse_app.commands.top import top
from inferpulse_app.commands.trace import trace
from inferpulse_app.commands.usage import usage

_EXIT_CODES = (
    "Exit codes: 0 all is well, 1 something is not, 2 bad usage, 3 no node there, 4 no valid "
    "token, 5 not found, 6 unreadable file."
)


@click.group(
    commands=[
        *(serve, proxy, top, tail, explain, cache, usage, plan, compare),
        *(trace, drain, resume, report, doctor),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_EXIT_CODES,
)
@click.version_option(package_name="inferpulse")
def main() -> None:
    """Live request, engine, node and GPU events for LLM inference servers."""
