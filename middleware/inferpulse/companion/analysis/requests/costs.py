"""What a request lost, and what it used and cost others. `steps/` works these out."""

import msgspec

from inferpulse.schema import timeline
from inferpulse.schema.codes import DelayCause

# From this size on, a delay names its culprit and appears in the explanation.
NOTABLE_DELAY_S = 0.1


class Delay(msgspec.Struct, frozen=True, gc=False):
    cause: DelayCause
    seconds: float
    start_s: float
    request_id: str | None = None
    tenant: str | None = None
    # For the explanation: the size of the other request's prompt, and the part of `seconds` that
    # was garbage collection.
    prompt_tokens: int | None = None
    collecting_s: float = 0.0

    @property
    def is_garbage_collection(self) -> bool:
        return self.collecting_s > self.seconds / 2

    def for_timeline(self) -> timeline.Delay:
        return timeline.Delay(self.cause, self.seconds, self.start_s, self.request_id, self.tenant)


class Costs(msgspec.Struct, frozen=True, gc=False):
    # Largest first.
    delays: tuple[Delay, ...] = ()
    # For the one that mattered, if any did.
    advice: str | None = None
    delayed_others_s: float | None = None
    gpu_seconds: float | None = None
    energy_joules: float | None = None


NO_COSTS = Costs()
