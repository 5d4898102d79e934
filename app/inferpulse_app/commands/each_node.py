"""Drains or resumes several nodes side by side. One that fails does not stop the others."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from inferpulse_app.client.errors import NodeError
from inferpulse_app.client.lookup import resolve
from inferpulse_app.client.node import NodeClient, client_for
from inferpulse_app.client.replicas import Replica
from inferpulse_app.client.token import TokenFinder
from inferpulse_app.exits import CommandError, Exit, print_error
from inferpulse_app.records.schema import DrainReport, Parsed
from inferpulse_app.views.lines import Part, Screen, line, print_json

DrainAnswer = Parsed[DrainReport]
Outcomes = list[tuple[NodeClient, DrainAnswer | CommandError]]


def ask_each(
    urls: tuple[str, ...],
    token_file: Path | None,
    ask: Callable[[NodeClient], Awaitable[DrainAnswer]],
) -> Outcomes:
    tokens = TokenFinder(token_file)
    clients = [client_for(url, tokens) for url in urls or [None]]
    nodes = {client.address.url: client for client in clients}.values()

    async def ask_one(node: NodeClient) -> tuple[NodeClient, DrainAnswer | CommandError]:
        try:
            async with node:
                await _warn_of_other_replicas(node)
                if sys.stdout.isatty():  # to learn its name
                    with suppress(NodeError):
                        await node.state()
                return node, await ask(node)
        except CommandError as error:
            return node, error

    async def ask_all() -> Outcomes:
        return await asyncio.gather(*map(ask_one, nodes))

    return asyncio.run(ask_all())


def print_each(
    outcomes: Outcomes, describe: Callable[[DrainAnswer], tuple[list[Part], bool]], *, as_json: bool
) -> Exit:
    """`describe` gives a sentence, and whether all is well. Returns the highest exit code."""
    codes, documents, several = [], [], len(outcomes) > 1
    for node, outcome in outcomes:
        if isinstance(outcome, CommandError):
            print_error(outcome.message)
            codes.append(outcome.code)
            documents.append({"url": node.address.url, "error": outcome.message})
            continue
        sentence, is_well = describe(outcome)
        codes.append(Exit.OK if is_well else Exit.UNWELL)
        documents.append({"url": node.address.url, **outcome.raw})
        if not as_json:
            # Only a terminal shows the name. Scripts match the sentence that a pipe gets.
            screen, label = Screen(), node.address.label if several else ""
            label = Replica(node, node.address).title if screen.is_terminal else label
            screen.print([line(label and f"{label}: ", *sentence)])
        elif not several:
            print_json(outcome.raw)
    if as_json and several:
        print_json({"nodes": documents})
    return max(codes)


async def _warn_of_other_replicas(node: NodeClient) -> None:
    """A name is not expanded here, since one command would then drain a whole service."""
    ips = [address.ip or "" for address in await resolve(node.address)]
    ipv6 = sum(":" in ip for ip in ips)
    if max(ipv6, len(ips) - ipv6) > 1:
        print_error(
            f"{node.address.label} has {len(ips)} addresses, and this goes to only one. "
            "To choose, give each node's own address."
        )
