"""How `inferpulse serve` sets vLLM's `--shutdown-timeout` and our `drain_timeout`."""

import multiprocessing.connection
import os
from argparse import Namespace

import pytest
from vllm.v1.engine.utils import CoreEngineProcManager

from inferpulse import Config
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
