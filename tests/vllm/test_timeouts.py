"""How `inferpulse serve` sets vLLM's `--shutdown-timeout` and our `drain_timeout`."""

import asyncio
import multiprocessing.connection
import os
import queue
from argparse import Namespace

import pytest
from vllm.v1.engine.utils import CoreEngineProcManager

from inferpulse import Config
from inferpulse.engines import Server
from inferpulse.server.http import shutdown
from inferpulse_app.engines.vllm.shutdown import reconcile_timeouts


@pytest.fixture(autouse=True)
def _undo_changes(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(CoreEngineProcManager, "shutdown", CoreEngineProcManager.shutdown)


@pytest.mark.parametrize(
    ("given", "drain_timeout", "expected"), [(600, None, 600), (600, "7", 7), (1, None, None)]
)
def test_a_users_timeout_is_kept_and_lengthens_only_the_default_drain(
    given, drain_timeout, expected
):
    if drain_timeout:
        os.environ["INFERPULSE_DRAIN_TIMEOUT"] = drain_timeout
    args, config = Namespace(shutdown_timeout=given), Config()
    reconcile_timeouts(args, config)
    assert args.shutdown_timeout == given
    assert Config().drain_timeout == (expected or config.drain_timeout)


def test_a_drain_with_no_timeout_gets_one_that_vllm_can_wait_for():
    args = Namespace(shutdown_timeout=0)
    reconcile_timeouts(args, Config(drain_timeout="none"))
    assert args.shutdown_timeout >= 24 * 3600
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer:
        writer.send(None)
        assert multiprocessing.connection.wait([reader], args.shutdown_timeout) == [reader]


def test_the_forced_exit_waits_for_the_servers_own_timeout(monkeypatch):
    waits, handlers, exits = [], [], queue.SimpleQueue()
    monkeypatch.setattr(shutdown, "time", Namespace(monotonic=lambda: 0, sleep=waits.append))
    monkeypatch.setattr(shutdown, "force_exit", exits.put)

    async def start():
        server = Server(None, handlers.append, lambda: None, shutdown_timeout=600)
        shutdown.Shutdown(Config(drain_timeout=1), None, server, None, None)

    asyncio.run(start())
    handlers[0]()
    assert "602 s" in exits.get(timeout=30)
    assert waits == [602]
