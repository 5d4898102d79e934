"""Leaves a `startup_failed` incident when `inferpulse serve` ends before it has served.

The engine's hooks record a failure to load the model, with more detail. This covers all others: a
bad flag, a missing model, a port in use.
"""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from inferpulse import Config, ConfigError, ExportConfig, Pulse
from inferpulse.companion.store.incident_files import IncidentFolder
from inferpulse.engines.startup import STARTING_VARIABLE, note_serving
from inferpulse_app.exits import CommandError
from inferpulse_app.local_settings import setting, state_folders

_began_at = time.time()


@contextmanager
def recording_failure() -> Iterator[None]:
    if STARTING_VARIABLE not in os.environ:  # else this process has replaced itself
        with suppress(OSError), tempfile.NamedTemporaryFile(delete=False) as mark:
            os.environ[STARTING_VARIABLE] = mark.name
    try:
        yield
    except SystemExit as stop:
        if stop.code:
            record_failure(stop.__context__)
        raise
    except Exception as error:
        record_failure(error)
        raise
    finally:
        note_serving()


def record_failure(error: BaseException | None) -> None:
    """Unless the node has served, or one of its processes has written an incident."""
    with suppress(CommandError):  # state_dir is itself the bad setting
        if note_serving() and not _has_new_incident():
            engine = Pulse(_usable_config()).engine
            engine.set_devices(())
            engine.failed_to_start(error)


def _has_new_incident() -> bool:
    incidents = (one for path in state_folders() for _, one in IncidentFolder(path).read_all())
    host = socket.gethostname()
    return any(one.get("host") == host and one.get("time", 0) >= _began_at for one in incidents)


def _usable_config() -> Config:
    try:
        return Config()
    except ConfigError:
        export = ExportConfig.model_construct()
        return Config.model_construct(state_dir=setting("state_dir"), export=export)
