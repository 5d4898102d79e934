"""Clients that write exactly the bytes that a test gives them."""

from tests.proxy.stand_in import CHUNKED, SSE, as_chunk, read_head
from tests.support.client import CHAT
from tests.support.frames import TOKEN
from tests.support.servers import BIN

PROXY = [BIN / "inferpulse", "proxy", "--port", "{port}", "--upstream"]


def send(node, line, *headers, body=b"", host="localhost:8000"):
    connection = node.connect()
    head = "\r\n".join([f"{line} HTTP/1.1", f"Host: {host}", *headers, "", ""])
    connection.sendall(head.encode("latin-1") + body)
    return connection


def open_stream(node, upstream, path=CHAT, first=TOKEN, content_type=SSE):
    """Both ends of a stream with the id `stream`, once its first bytes have arrived."""
    connection = node.send_raw("stream", path, stream=True)
    call = upstream.take_whole()
    call.start(200, content_type, CHUNKED)
    call.send(as_chunk(first))
    response = read_head(connection)
    assert response.read(len(first)) == first.encode()
    return connection, response, call
