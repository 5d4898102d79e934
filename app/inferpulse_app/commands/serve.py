"""`inferpulse serve`."""

import click

from inferpulse_app.engines import DEFAULT_ENGINE, launchers

_OPTION = "--engine"


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option(_OPTION, metavar="NAME", help="vllm, which is the default, or sglang.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="MODEL [ENGINE_FLAGS]...")
def serve(engine: str | None, arguments: tuple[str, ...]) -> None:
    """Serve MODEL on vLLM or SGLang with every hook on.

    Takes any flag of `vllm serve` or `sglang serve`; `inferpulse serve MODEL --help` lists them.
    It binds 127.0.0.1 unless --host is given. With no accelerator it runs slowly on the CPU.
    Settings come from INFERPULSE_* variables.
    """
    named, passed_on = _take_engine(arguments)
    if not passed_on:
        example = "inferpulse serve HuggingFaceTB/SmolLM2-135M-Instruct"
        raise click.UsageError(f"Name a model, for example: {example}")
    given = next(name for name in (named, engine, DEFAULT_ENGINE) if name is not None)
    known = launchers()
    if (launcher := known.get(given.strip().lower())) is None:
        raise click.UsageError(f"{_OPTION} must be {' or '.join(known)}, not {given!r}.")
    from inferpulse_app.engines.failed_start import recording_failure

    with recording_failure():
        launcher.launch(passed_on)


def _take_engine(arguments: tuple[str, ...]) -> tuple[str | None, list[str]]:
    """Click reads no option after MODEL, so that the engine's own `--help` gets through."""
    engine, passed_on, words = None, [], iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        if option == _OPTION:
            engine = value if equals else next(words, "")
        else:
            passed_on.append(word)
    return engine, passed_on
