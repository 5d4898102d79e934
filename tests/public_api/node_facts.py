"""Routes and the keys of their answers, from a running node."""

import re

from tests.support.frames import ANSWER
from tests.support.waiting import wait_until

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
# Their keys are data. An event's keys come from its declaration.
OPAQUE = ("node.warnings", "node.fallbacks", "events[]")


def node_facts(node):
    """`node` serves a `Middleware`. Its engine is dead afterwards."""
    node.pulse.engine.describe("tiny", batch_slots=4, kv_capacity_tokens=1024)
    node.pulse.engine.step(running=0, waiting=0, kv_usage=0.5)
    timeline = node.ended(node.post(stream=True, script=ANSWER))
    yield from key_facts("timeline", timeline)
    wait_until(lambda: node.state()["devices"], what="the GPUs")
    node.pulse.engine.died(RuntimeError())
    (incident,) = wait_until(lambda: node.state()["incidents"], what="the incident")
    yield from key_facts("state", node.state())
    yield from route_facts(node)
    answers = {
        "GET /health": "/health",
        "GET /pulse/requests": "/pulse/requests",
        "GET /pulse/incidents/{id}": f"/pulse/incidents/{incident['id']}",
        "POST /pulse/drain": "/pulse/drain",
        "DELETE /pulse/drain": "/pulse/drain",
    }
    for route, path in answers.items():
        answer = node.admin.request(route.split()[0], path).json()
        yield from ((f"route {route} answers with key {key}", key) for key in answer)


def route_facts(node):
    config = node.pulse.config
    admin = [
        f"{config.pulse_path}{path}{'{id}' if path.endswith('/') else ''}"
        for path in node.app._serving.node.admin._routes
    ]
    for path in [*node.app._probes, config.metrics_path, f"{config.pulse_path}/", *admin]:
        for method in METHODS:
            # A route refuses an unknown parameter before it acts, and lists those that it knows.
            answer = node.admin.request(method, path, params={"no-such-parameter": 1})
            if answer.status_code in (404, 405):
                continue
            yield f"route {method} {path} exists", path
            if answer.status_code == 400:
                names = re.search(r"allowed: (.*?)\.", answer.text)[1].split(", ")
                yield from ((f"route {method} {path} takes ?{n}", n) for n in names if n != "none")


def key_facts(document, value, path=""):
    if path in OPAQUE:
        return
    if isinstance(value, list):
        for item in value:
            yield from key_facts(document, item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{key}" if path else key
            yield f"{document} has key {inner}", inner
            yield from key_facts(document, item, inner)
