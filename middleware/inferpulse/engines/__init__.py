"""What an engine adapter is written against. The adapters that we ship are the folders here."""

from inferpulse.common.diagnosis import diagnose
from inferpulse.engines.adapter import Adapter, Server
from inferpulse.engines.engine import Engine
from inferpulse.engines.prefix_cache import PrefixCache
from inferpulse.schema.devices import Diagnosis
from inferpulse.server.node.step_log import PeerRequest, StepLog

__all__ = [
    "Adapter",
    "Diagnosis",
    "Engine",
    "PeerRequest",
    "PrefixCache",
    "Server",
    "StepLog",
    "diagnose",
]
