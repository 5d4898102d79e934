"""Keeps vLLM's `--shutdown-timeout` and our `drain_timeout` from cutting each other short."""

import math
import os
from argparse import Namespace
from typing import Any

from inferpulse import Config
from inferpulse.engines.vllm.server import ENGINE_EXIT_S, OWN_TIMEOUT_VARIABLE
from inferpulse.parsing.environment import read_environment

# vLLM has no value for "never", and cannot wait for a process for more than 24 days.
MAX_SHUTDOWN_TIMEOUT_S = 7 * 24 * 3600


def reconcile_timeouts(args: Namespace, config: Config) -> None:
    timeout = getattr(args, "shutdown_timeout", None)
    if timeout == 0:
        # vLLM kills its API servers and its engine after this, so it has to outlast our drain.
        args.shutdown_timeout = math.ceil(min(config.exit_budget, MAX_SHUTDOWN_TIMEOUT_S))
        os.environ[OWN_TIMEOUT_VARIABLE] = "1"
        _limit_wait_for_shared_engine(args)
    elif timeout and timeout > config.drain_timeout and "drain_timeout" not in read_environment():
        os.environ["INFERPULSE_DRAIN_TIMEOUT"] = str(timeout)


def _limit_wait_for_shared_engine(args: Namespace) -> None:
    """Once several API servers have drained, vLLM would give a hung engine all the time left."""
    from vllm.v1.engine.utils import CoreEngineProcManager

    shut_down = CoreEngineProcManager.shutdown

    def shutdown(manager: Any, timeout: float | None = None) -> None:
        if timeout and (args.api_server_count or 1) > 1:
            timeout = min(timeout, ENGINE_EXIT_S)
        shut_down(manager, timeout)

    CoreEngineProcManager.shutdown = shutdown
