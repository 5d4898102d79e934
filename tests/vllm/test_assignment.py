from unittest.mock import Mock

import pytest
from vllm.config import ParallelConfig

from inferpulse.engines.vllm.description import assigned_devices, describe_devices


@pytest.mark.parametrize(
    ("visible", "parallel", "expected", "certain"),
    [
        ("", {}, ("0",), True),
        ("3,1,2", {"tensor_parallel_size": 2}, ("3", "1"), True),
        ("", {"data_parallel_size": 2, "data_parallel_size_local": 2}, ("0", "1"), True),
        ("", {"assigned_physical_gpu_ids": [5]}, ("5",), True),
        ("", {"data_parallel_size": 4, "data_parallel_size_local": 2}, None, False),
    ],
)
def test_the_engine_uses_only_some_of_the_visible_gpus(
    monkeypatch, visible, parallel, expected, certain
):
    class Config:
        parallel_config = ParallelConfig(distributed_executor_backend="mp", **parallel)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert assigned_devices(Config, on_cpu=False) == (expected, certain)


def test_a_model_over_two_hosts_has_more_gpus_than_this_one_monitors(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    parallel = ParallelConfig(distributed_executor_backend="mp", tensor_parallel_size=4, nnodes=2)
    engine = Mock()
    describe_devices(engine, Mock(parallel_config=parallel), on_cpu=False)
    engine.set_devices.assert_called_once_with(("0", "1"), certain=True, total=4)
