"""Asks several sources side by side, and keeps track of who answered and what is missing."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from inferpulse_app.client.errors import NodeError
from inferpulse_app.client.replicas import Replica, labels_of, none_answered
from inferpulse_app.exits import CommandError, Exit, print_error
from inferpulse_app.records.labels import NodeLabels
from inferpulse_app.sources.protocol import Source
from inferpulse_app.sources.saved import SavedSource

MAX_PROBLEMS_SHOWN = 5

T = TypeVar("T")


class SourceGroup:
    def __init__(
        self,
        replicas: Sequence[Replica] = (),
        saved: Sequence[SavedSource] = (),
        down: CommandError | None = None,
    ) -> None:
        """`down` says why `saved` is read in place of a node, with the exit code for that."""
        self.replicas = list(replicas)
        self.saved = list(saved)
        self.down = down

    async def ask(self, question: Callable[[Source], Awaitable[T]]) -> list[T]:
        """A node that fails is not asked again. It raises if none is left."""

        async def ask_node(number: int, replica: Replica) -> list[T]:
            try:
                return [] if replica.failure else [await question(replica.client)]
            except NodeError as failure:
                self.replicas[number] = replica.failed(failure)
                return []

        by_node = await asyncio.gather(*(ask_node(*pair) for pair in enumerate(self.replicas)))
        if self.replicas and not any(by_node) and not self.saved:
            raise none_answered(self.replicas)
        return [
            *(answer for answers in by_node for answer in answers),
            *[await question(source) for source in self.saved],
        ]

    @property
    def labels(self) -> NodeLabels:
        labels = labels_of(self.replicas)
        return labels._replace(several=len(self.replicas) + len(self.paths) > 1)

    @property
    def paths(self) -> list[Path]:
        return [path for source in self.saved for path in source.paths]

    @property
    def silent(self) -> list[Replica]:
        return [one for one in self.replicas if one.failure is not None]

    @property
    def problems(self) -> list[str]:
        """What those who answered could not read."""
        of_nodes = (f"{one.title}: {p}" for one in self.replicas for p in one.client.problems)
        found = [*of_nodes, *(problem for source in self.saved for problem in source.problems)]
        return [f"{problem.removesuffix('.')}." for problem in found]

    @property
    def code(self) -> Exit:
        """For an answer that should cover every node."""
        failures = (self.down, *(one.failure for one in self.replicas))
        codes = [failure.code for failure in failures if failure]
        return max([*codes, Exit.BAD_FILE if self.problems else Exit.OK])

    def to_json(self) -> dict[str, Any]:
        """Nothing for one node with a whole answer."""
        found: dict[str, Any] = {}
        if len(self.replicas) > 1 or (self.replicas and self.saved):
            found["nodes"] = [one.to_json() for one in self.replicas]
        if len(self.paths) > 1 or any(
            one.title == "History" or self.replicas for one in self.saved
        ):
            found["read_from"] = list(map(str, self.paths))
        if self.problems:
            found["problems"] = self.problems
        return {**found, "partial": bool(self.silent or self.problems)} if found else {}

    def print_warnings(self) -> None:
        for warning in self._warnings():
            print_error(warning)

    def refuse_if_unreadable(self) -> None:
        """For an empty answer, which files that could not be read must not pass for."""
        if self.saved and self.problems:
            reasons = [self.down.message] if self.down else []
            raise CommandError(Exit.BAD_FILE, " ".join(reasons + self._first_problems()))

    def not_found(self, noun: str, any_id: str, rest: str = ".") -> CommandError:
        """It is not known to be absent unless every node has answered."""
        self.refuse_if_unreadable()
        answered = [f"on {one.title}" for one in self.replicas if one.failure is None]
        places = " or ".join([*answered, *(f"in {path}" for path in self.paths)])
        errors = [self.down, *(one.error for one in self.replicas)]
        sentences = [error.message for error in errors if error] + self._first_problems()
        sentences.append(f"No {noun} {places} has the id {any_id!r}{rest}")
        return CommandError(self.code or Exit.NOT_FOUND, " ".join(sentences))

    def _first_problems(self) -> list[str]:
        more = len(problems := self.problems) - MAX_PROBLEMS_SHOWN
        return problems[:MAX_PROBLEMS_SHOWN] + [f"{more} more could not be read."] * (more > 0)

    def _warnings(self) -> Iterator[str]:
        if self.down is not None:
            paths = " and ".join(map(str, self.paths))
            yield f"{self.down.message} This is from the history in {paths}."
        for one in self.replicas:
            if one.error is not None:
                yield f"{one.error.message} The answer is partial."
            elif one.client.is_load_balancer:
                yield (
                    f"{one.address.label} leads to several nodes, and only {one.name} was asked. "
                    "Give each as a --url, or a name that resolves to them all."
                )
            for key, text in one.state.value.node.warnings.items() if one.state else ():
                if key.startswith("history"):
                    yield f"{one.title}: {text or key}"
        yield from (f"{problem} The answer is partial." for problem in self._first_problems())
