"""Elastic scaling and the engine cores both say when the engine is paused."""

from types import SimpleNamespace

from inferpulse.engines.vllm.scaling import ScalingWatch


def test_a_cores_late_report_that_it_resumed_does_not_keep_a_retired_rank_ready(serve):
    node = serve()
    llm = SimpleNamespace(should_keep_api_server_alive=True, engine_core=None)
    patcher = SimpleNamespace(find=lambda *_: None, wrap=lambda *_, **__: True)
    watch = ScalingWatch(node.pulse.engine, llm, patcher, on_scaled=None)
    watch.poll()
    node.pulse.engine.awake()
    watch.poll()
    assert node.health() == (503, "unavailable", ["engine_asleep"])
