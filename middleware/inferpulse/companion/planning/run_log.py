"""Makes the notes that history keeps of this run: its setup, its steps, and advice."""

import dataclasses
import threading
from collections import deque
from collections.abc import Callable, Mapping

from inferpulse.companion.analysis.steps.attribution import Attribution
from inferpulse.companion.devices.hardware import Hardware
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.restorable import Restorable
from inferpulse.companion.store.database import as_json
from inferpulse.companion.store.rows import run_label
from inferpulse.companion.store.run_notes import Note, NoteKind
from inferpulse.companion.workers import Workers
from inferpulse.config import Config
from inferpulse.schema.facts import EngineDescribed
from inferpulse.schema.runs import RECORDED_SETTINGS, Launch, Setup, StepTotal
from inferpulse.schema.tenants import Tenant
from inferpulse.version import __version__

# A note of steps covers this long. The first ones are short, so that a brief run has some.
PERIOD_S, FIRST_PERIOD_S, _FIRST_NOTES = 10.0, 1.0, 30
MAX_WAITING_NOTES = 256
_SIZES = ("batch_slots", "kv_capacity_tokens", "block_size", "context_tokens")


class RunLog(Restorable):
    """Any thread may call it, but not under the companion's lock."""

    SAVED = ("_started_at", "_engine", "_tenants")

    def __init__(
        self,
        config: Config,
        bus: Bus,
        node: NodeIdentity,
        workers: Workers,
        hardware: Hardware,
        attribution: Attribution,
        on_steps: Callable[[list[StepTotal], Setup], None],
    ) -> None:
        self._config, self._bus, self._node = config, bus, node
        self._workers, self._hardware, self._attribution = workers, hardware, attribution
        self._on_steps = on_steps
        self._started_at = self._period_since = bus.now()
        self._engine: EngineDescribed | None = None
        self._tenants: Mapping[str, Tenant] = config.tenants
        self._setup: Setup | None = None
        self._step_notes = 0
        self._notes: deque[tuple[NoteKind, float, float, object]] = deque(maxlen=MAX_WAITING_NOTES)
        self._lock = threading.Lock()

    def note_engine(self, fact: EngineDescribed) -> None:
        self._engine = fact

    def note_tenants(self, tenants: Mapping[str, Tenant]) -> None:
        self._tenants = tenants

    def note_advice(self, since: float, until: float, advice: str) -> None:
        self._notes.append(("advice", since, until, advice))

    def tick(self) -> None:
        period_s = FIRST_PERIOD_S if self._step_notes < _FIRST_NOTES else PERIOD_S
        if self._setup is None or not 0 <= self._bus.now() - self._period_since < period_s:
            self.end_period()

    def end_period(self) -> None:
        """Afterwards the notes have every step that has been applied."""
        with self._lock:
            since, now = self._period_since, self._bus.now()
            if (setup := self._describe()) != self._setup:
                self._notes.append(("setup", self._started_at, now, setup))
            self._period_since, self._setup = now, setup
            if steps := self._attribution.take_step_totals():
                self._notes.append(("steps", since, now, steps))
                self._step_notes += 1
            self._on_steps(steps, setup)

    def take_notes(self, is_last: bool) -> list[Note]:
        if is_last:
            self.end_period()
        label = run_label(self._node.name, self._node.id)
        notes = [self._notes.popleft() for _ in range(len(self._notes))]
        return [
            Note(label, kind, round(since * 1e6), round(until * 1e6), as_json(content))
            for kind, since, until, content in notes
        ]

    def _describe(self) -> Setup:
        config, engine, status = self._config, self._engine, self._workers.last_status
        launch, name = (engine.launch, engine.facts.name) if engine else (Launch(), None)
        sizes: dict[str, int | None] = {}
        versions = {**launch.versions, "inferpulse": __version__}
        if engine is not None:
            sizes = {size: getattr(engine.facts, size) for size in _SIZES}
            sizes |= {"step_tokens": engine.step_tokens, "chunk_tokens": engine.chunk_tokens}
            engines = len({worker.context.engine_id for worker in self._workers.all()})
            sizes["engines"] = engines if engines > 1 else None
            versions |= {name or "engine": engine.facts.version} if engine.facts.version else {}
        return Setup(
            engine=name,
            model=next(iter(status.models), None) if status else None,
            versions=versions,
            gpus=sorted(
                device.identity.name or "unknown" for device in self._hardware.gpus.devices
            ),
            flags=launch.flags,
            variables=launch.variables,
            sizes={size: value for size, value in sizes.items() if value},
            settings={
                setting: getattr(config, setting)
                for setting in RECORDED_SETTINGS
                if setting in config.model_fields_set
            },
            tenants={name: _without_keys(tenant) for name, tenant in self._tenants.items()},
        )


def _without_keys(tenant: Tenant) -> dict[str, object]:
    given = dataclasses.asdict(dataclasses.replace(tenant, key_sha256=())).items()
    return {name: value for name, value in given if value != getattr(Tenant, name)}
