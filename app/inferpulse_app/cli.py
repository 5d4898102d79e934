"""The `inferpulse` command."""

import click

from inferpulse_app.commands.serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inferpulse")
def main() -> None:
    """Live request, engine, node and GPU events for LLM inference servers."""


main.add_command(serve)
