"""`inferpulse serve`."""

import click

from inferpulse_app.engines import launchers

DEFAULT_ENGINE = "vllm"


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="MODEL [VLLM_FLAGS]...")
def serve(arguments: tuple[str, ...]) -> None:
    """Serve MODEL on vLLM with every hook on.

    Takes any `vllm serve` flag; `inferpulse serve MODEL --help=all` lists them. Unlike vLLM it
    binds 127.0.0.1 unless --host is given. With no accelerator it uses a slow, portable CPU
    worker. Settings come from INFERPULSE_* variables.
    """
    if not arguments:
        example = "inferpulse serve HuggingFaceTB/SmolLM2-135M-Instruct"
        raise click.UsageError(f"Name a model, for example: {example}")
    launchers()[DEFAULT_ENGINE].launch(list(arguments))
