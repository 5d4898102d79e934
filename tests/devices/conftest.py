import pytest


@pytest.fixture
def gpu_node(fake_driver, serve, clock, monkeypatch):
    """Starts a node on the fake driver, and waits for its first readings."""

    def start(visible="0", **settings):
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        node = serve(**{"clock": clock, "gpu_interval": "5ms", **settings})
        assert node.pulse._get_runtime().hardware.gpus.first_round.wait(20)
        return node

    return start
