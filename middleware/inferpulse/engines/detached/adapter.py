"""Attaches a node to schedulers in other processes, and describes the engine from what they say."""

from collections.abc import Callable
from typing import Any

import msgspec

from inferpulse.engines import Adapter, Diagnosis, Engine
from inferpulse.engines.changes import ChangeReporter
from inferpulse.engines.channel import PROTOCOL, Description, Hello, Subscription
from inferpulse.engines.detached.events import tag_for
from inferpulse.engines.detached.sequences import Sequences
from inferpulse.engines.schedulers import Schedulers
from inferpulse.engines.startup import report_startup
from inferpulse.server.requests.handle import current_request


class DetachedAdapter(Adapter):
    def __init__(
        self,
        engine: Engine,
        run: str,
        subscriptions: list[Subscription],
        on_gone: Callable[[Diagnosis | None], None],
        *,
        problem: str | None = None,
        is_alone: bool = False,
    ) -> None:
        """`on_gone` is called on the loop for each scheduler that ends, with the cause if it gave
        one. `problem` is a reason, which the caller knows, not to follow requests."""
        super().__init__(engine)
        self._run = run
        self._subscriptions = sorted(subscriptions, key=lambda one: _rank(one.hello))
        self._hellos = [one.hello for one in self._subscriptions]
        self._problem = problem
        self._is_alone = is_alone
        self._changes = ChangeReporter(engine)
        self._missing = [target for hello in self._hellos for target in hello.missing]
        self._version: str | None = None
        self._models: list[str] = []
        self.schedulers = Schedulers(engine, self._subscriptions, self._on_broken, on_gone)
        self.sequences: Sequences | None = None

    async def attach(self, app: Any) -> bool:
        engine, schedulers = self.engine, self.schedulers
        engine._runtime().engine.describe(front_end="unseen" if self._is_alone else "rust")
        if descriptions := [hello.description for hello in self._hellos if hello.description]:
            self._describe(descriptions)
        for hello in self._hellos:
            report_startup(engine, hello.startup if hello.description else [])
        if problem := self._problem or self._problem_with_schedulers():
            self._stop_following(problem)
            return True
        self.sequences = Sequences(engine, schedulers.catch_up, is_alone=self._is_alone)
        handlers = {
            **self.sequences.handlers,
            "adapters": lambda rank, at, names: engine.set_models(self._models, names),
            "fault": lambda rank, at, found: engine.faulted(msgspec.convert(found, Diagnosis)),
            "recovered": lambda rank, at: engine.recovered(),
        }
        schedulers.follow(self.sequences.bindings, handlers, is_shared=False)
        engine.set_hooks(
            "scheduler", every_step=True, has_work=self._has_work, is_busy=self._is_busy
        )
        return True

    def start(self) -> None:
        """Once the node is open. What the schedulers have sent until then has waited for it."""
        gate = self.engine._runtime().node.gate
        self.schedulers.start_reading(is_urgent=lambda: gate.has_limit)
        self.schedulers.catch_up()

    def poll(self) -> None:
        self._changes.report(self._missing, self.schedulers.receiver.unknown.copy(), self._version)

    def tag(self) -> str | None:
        """For the request that the proxy is handing over, if a scheduler will take the tag off."""
        if self.sequences is None or (state := current_request()._state) is None:
            return None
        self.sequences.expect(state)
        return tag_for(self._run, state.id)

    def _describe(self, descriptions: list[Description]) -> None:
        engine, first = self.engine, descriptions[0]
        ranks = [hello for hello in self._hellos if hello.description]
        self._version, self._models = first.facts.get("version"), first.models
        engine.describe(
            **first.facts,
            block_size=ranks[0].page_size,
            kv_capacity_tokens=sum(hello.kv_tokens for hello in ranks) or None,
            batch_slots=sum(hello.batch_slots for hello in ranks) or None,
        )
        if any(one.devices is None for one in descriptions):
            devices = None
        else:
            named = [name for one in descriptions for name in one.devices or ()]
            devices = list(dict.fromkeys(named + [h.device for h in self._hellos if h.device]))
        certain = all(one.devices_are_certain for one in descriptions)
        total = first.world_size and first.world_size * len(descriptions)
        engine.set_devices(devices, certain=certain, total=total)
        engine.set_advice({**first.advice, "server_busy": "Give inferpulse's process more CPU."})
        engine._record_launch(first.launch)
        engine.set_models(first.models)

    def _problem_with_schedulers(self) -> str | None:
        if any(hello.protocol != PROTOCOL for hello in self._hellos):
            return "the scheduler runs another version of inferpulse"
        if not all(hello.reports_steps for hello in self._hellos if hello.description):
            return f"the scheduler of version {self._version} cannot be hooked"
        return None

    def _has_work(self) -> bool:
        sequences = self.sequences
        return sequences is not None and len(sequences.open) > self.schedulers.loads.count_blocked()

    def _is_busy(self) -> bool:
        """Whether stopping it now would lose work, whoever asked for that work."""
        sequences, loads = self.sequences, self.schedulers.loads
        return sequences is not None and (bool(sequences.open) or loads.any_transferring())

    def _on_broken(self, target: str) -> None:
        self._missing.append(target)
        self._stop_following(f"the hook on {target} failed")

    def _stop_following(self, why: str) -> None:
        self.schedulers.stop_following()
        self.engine.set_hooks(None)
        if self.sequences is not None:
            self.sequences.give_up()
            self.sequences = None
        what = "no request is recorded" if self._is_alone else "events come from the wire only"
        self.engine.fall_back("engine_hooks", f"{what}: {why}")


def _rank(hello: Hello) -> int:
    return hello.description.rank if hello.description else 0
