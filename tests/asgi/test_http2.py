"""Large uploads that share one HTTP/2 connection, and so one flow-control window."""

import json

import h2.connection
import h2.events
import pytest

from tests.support.client import CHAT
from tests.support.servers import APP_FACTORY, BIN, ProcessServer
from tests.support.waiting import wait_until

SERVERS = {
    "hypercorn": [BIN / "hypercorn", f"{APP_FACTORY}()", "--bind", "127.0.0.1:{port}"],
    "granian": [
        BIN / "granian",
        "--interface",
        "asgi",
        "--port",
        "{port}",
        "--factory",
        APP_FACTORY,
    ],
}


def post_together(server, count, on_answer, **body):
    """Shares the window between the streams, and returns their statuses."""
    content, socket = json.dumps(body).encode(), server.connect()
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    sent, statuses = dict.fromkeys(range(1, 2 * count, 2), 0), {}
    head = [(":method", "POST"), (":scheme", "http"), (":authority", "x"), (":path", CHAT)]
    for stream in sent:
        connection.send_headers(stream, head)

    def room(stream):
        left = 0 if stream in statuses else len(content) - sent[stream]
        return left and min(left, connection.local_flow_control_window(stream), 16384)

    while len(statuses) < count:
        while ready := [stream for stream in sent if room(stream)]:
            stream = min(ready, key=sent.get)
            start, sent[stream] = sent[stream], sent[stream] + room(stream)
            connection.send_data(
                stream, content[start : sent[stream]], sent[stream] == len(content)
            )
        socket.sendall(connection.data_to_send())
        received = socket.recv(65536)
        assert received, "the server closed the connection"
        for event in connection.receive_data(received):
            if isinstance(event, h2.events.ResponseReceived):
                statuses[event.stream_id] = int(dict(event.headers)[b":status"])
                on_answer()
    return sorted(statuses.values())


@pytest.mark.parametrize("command", SERVERS.values(), ids=SERVERS)
def test_a_queued_or_refused_upload_does_not_hold_up_the_one_that_has_the_slot(command, tmp_path):
    with ProcessServer(command, tmp_path, max_concurrent=1, max_queue=1) as server:
        server.wait_until_ready()
        assert post_together(server, 2, lambda: None, image="A" * 3_000_000, json={}) == [200, 200]
        refused = tmp_path / "refused"
        body = {"image": "A" * 3_000_000, "before": [{"file": str(refused)}], "json": {}}
        assert post_together(server, 3, refused.touch, **body) == [200, 200, 429]
        wait_until(lambda: server.state()["capacity"]["free_requests"] == 1)
