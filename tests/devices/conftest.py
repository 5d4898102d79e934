import pytest

from tests.support.inside import companion_of


@pytest.fixture
def gpu_node(fake_driver, serve, clock, monkeypatch):
    """Starts a node on the fake driver, and waits for its first readings."""

    def start(visible="0", **settings):
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        node = serve(**{"clock": clock, "gpu_interval": "5ms", **settings})
        assert companion_of(node.pulse).hardware.gpus.first_round.wait(20)
        ask_health = node.health

        def health(*path):
            """A device's fault reaches the server just after its event, and before any answer."""
            node.state()
            return ask_health(*path)

        node.health = health
        return node

    return start
