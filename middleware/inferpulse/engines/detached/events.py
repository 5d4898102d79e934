"""What a scheduler and a server agree on when no hook of ours is in the front end."""

import os
import secrets

import msgspec

from inferpulse.schema.codes import Operation, RejectReason
from inferpulse.schema.facts import Key

# Set by the process that starts the schedulers, if they are to report in this way.
RUN_VARIABLE = "_INFERPULSE_RUN"
# Set too if the server is on `admin_port`, and connects as soon as a scheduler listens.
ALONE_VARIABLE = "_INFERPULSE_ALONE"

# The event `ended` has a reason, as for `Request.finished`, or one of these. The first is the front
# end's abort, which may be a stop string or a client that has left. The others are refusals.
DROPPED = "dropped"
REFUSALS: tuple[RejectReason, ...] = ("unavailable", "overloaded", "bad_request")


class Arrival(msgspec.Struct, array_like=True, gc=False):
    """The value of the event `arrived`."""

    key: Key
    prompt_tokens: int | None
    # A lower one goes first. `None` if the engine ignores priorities.
    priority: int | None
    # Choices of one prompt have the same.
    prompt: str
    # The id of our request, if the sequence came with its tag. The rest matters only if not.
    request: str | None
    # When the front end took it, where that is known.
    received_at: float | None = None
    is_choice: bool = False
    operation: Operation = "other"
    response_id: str | None = None
    client_id: str | None = None
    session: str | None = None
    model: str | None = None


def start_run(*, alone: bool) -> str:
    """For the schedulers that this process starts from now on. Returns the run's id."""
    os.environ[RUN_VARIABLE] = run = secrets.token_hex(8)
    os.environ[ALONE_VARIABLE] = "1" if alone else ""
    return run


def tag_for(run: str, request_id: str) -> str:
    """What goes before a value that the front end hands to the scheduler. No client knows the
    run's id, so none can write a tag."""
    return f"{run}.{request_id}."


def remove_tag(run: str, value: str | None) -> tuple[str | None, str | None]:
    """The request's id, and the value as the client sent it."""
    if value is None or not value.startswith(run):
        return None, value
    _, request_id, own = value.split(".", 2)
    return request_id, own or None
