"""What an engine adapter is written against. The adapters that we ship are the folders here."""

from inferpulse.devices.diagnosis import Diagnosis, diagnose
from inferpulse.engines.adapter import Adapter, Server
from inferpulse.engines.engine import Engine
from inferpulse.steps.log import PeerRequest, StepLog

__all__ = ["Adapter", "Diagnosis", "Engine", "PeerRequest", "Server", "StepLog", "diagnose"]
