"""What the tests of devices share."""

from tests.support.waiting import wait_until

HEALTHY = (200, "accepting", [])


def without_keep_alive(node):
    """Uvicorn drops a connection after the app has raised, maybe as it is being used again."""
    node.http.headers["connection"] = "close"
    return node


def device(node):
    return node.state()["devices"][0]


def read_again(node, gpu):
    """Wait until a whole reading was taken after this call."""
    for _ in range(2):
        gpu.temperature += 1
        wait_until(lambda: device(node)["temperature_celsius"] == gpu.temperature)
