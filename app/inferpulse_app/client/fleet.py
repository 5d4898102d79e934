"""Every node that some URLs stand for, with a client for each address."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from inferpulse_app.client.address import Address, parse_address
from inferpulse_app.client.errors import NodeError
from inferpulse_app.client.lookup import resolve
from inferpulse_app.client.node import NodeClient
from inferpulse_app.client.replicas import Replica, distinct_replicas
from inferpulse_app.client.token import TokenFinder
from inferpulse_app.commands.common import DEFAULT_URL

LOOKUP_INTERVAL_S = 2.0


class Fleet:
    def __init__(self, urls: Sequence[str], token_file: Path | None) -> None:
        typed = map(parse_address, urls or [DEFAULT_URL])
        self._typed = list({address.url: address for address in typed}.values())
        self._tokens = TokenFinder(token_file)
        self._latest: dict[Address, Replica] = {}

    async def __aenter__(self) -> Self:
        await self._look_up()
        return self

    async def __aexit__(self, *error: object) -> None:
        for one in self._latest.values():
            await one.client.__aexit__()

    def replicas(self) -> list[Replica]:
        """Each node once, as it was last heard from, in the order of the URLs."""
        return distinct_replicas(
            (typed, [one for address, one in self._latest.items() if address.url == typed.url])
            for typed in self._typed
        )

    def replica_of(self, client: NodeClient) -> Replica | None:
        """`None` if another address stands for its node."""
        return next((one for one in self.replicas() if one.client is client), None)

    async def identify_all(self) -> list[Replica]:
        await asyncio.gather(*(self.identify(one.client) for one in self._latest.values()))
        return self.replicas()

    async def identify(self, client: NodeClient) -> Replica:
        """Asks for its state."""
        try:
            state = await client.state()
        except NodeError as failure:
            found = self._latest[client.address].failed(failure)
        else:
            found = Replica(client, client.address, state)
        self._latest[client.address] = found
        return found

    async def watch(
        self,
        work: Callable[[NodeClient], Coroutine[Any, Any, None]],
        on_gone: Callable[[Replica], None] = lambda replica: None,
    ) -> NoReturn:
        """Runs `work` for each address, as addresses come and go. It ends when one raises."""
        tasks: dict[Address, asyncio.Task[None]] = {}
        try:
            while True:
                for address, one in self._latest.items():
                    if address not in tasks:
                        tasks[address] = asyncio.create_task(work(one.client))
                done, _ = await asyncio.wait(
                    tasks.values(), timeout=LOOKUP_INTERVAL_S, return_when=asyncio.FIRST_EXCEPTION
                )
                for task in done:
                    task.result()
                listed, shown = await self._look_up(), self.replicas()
                # One that is draining may have left the name's list, and still answer.
                gone = [a for a in tasks.keys() - listed if self._latest[a].failure is not None]
                clients = [self._latest.pop(address).client for address in gone]
                for address in gone:
                    tasks.pop(address).cancel()
                for one in shown:
                    if one.client in clients:
                        on_gone(one)
                await asyncio.gather(*(client.__aexit__() for client in clients))
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    async def _look_up(self) -> list[Address]:
        by_url = await asyncio.gather(*map(resolve, self._typed))
        listed = [address for addresses in by_url for address in addresses]
        for address in listed:
            if address not in self._latest:
                client = await NodeClient(address, self._tokens).__aenter__()
                self._latest[address] = Replica(client, address)
        return listed
