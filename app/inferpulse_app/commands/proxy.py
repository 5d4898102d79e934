"""`inferpulse proxy`."""

import click


@click.command()
@click.option(
    "--upstream",
    required=True,
    metavar="URL",
    help="The server to stand in front of, such as http://127.0.0.1:8080.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on; 0 picks a free one.",
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="A name under which clients reach the proxy, or * for any. Can be repeated.",
)
def proxy(upstream: str, host: str, port: int, allow_host: tuple[str, ...]) -> None:
    """Stand in front of llama.cpp, Ollama, TGI or any other server.

    Passes every request on to the upstream and adds events, health, metrics, admission,
    deadlines and a drain on SIGTERM. Settings come from INFERPULSE_* variables.
    """
    from inferpulse_app.proxy.launch import launch

    launch(upstream, host, port, ",".join(allow_host).replace(",", " ").split())
