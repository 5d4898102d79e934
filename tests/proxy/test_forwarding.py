import gzip
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.proxy.sending import open_stream, send
from tests.proxy.stand_in import CHUNKED, SSE, StandIn, as_chunk, read_head
from tests.support.client import CHAT, ending
from tests.support.frames import COMPLETION, DONE, STOP, TOKEN, usage
from tests.support.waiting import wait_until

EVERY_BYTE = bytes(range(256))
# Several times what the kernel's buffers on two connections can hold.
FLOOD_BYTES = 256 * 2**20


def test_a_request_arrives_as_sent_with_only_forwarding_headers_added(proxy, upstream):
    sent = ["X-Twice: 1", "Cookie: a=1;b", "X-Twice: 2", "Origin: http://page.example"]
    sent += ["Authorization: Bearer key", "Content-Encoding: br", "Content-Length: 256"]
    send(proxy, "PUT /files", *sent, body=EVERY_BYTE)
    call = upstream.take_whole()
    assert (call.line, call.body) == ("PUT /files HTTP/1.1", EVERY_BYTE)
    assert call.header("via").startswith("1.1 inferpulse-")
    assert [f"{name}: {value}".lower() for name, value in call.headers if name != "via"] == [
        f"host: 127.0.0.1:{upstream.port}",
        *map(str.lower, sent[:-1]),
        "x-forwarded-proto: http",
        "x-forwarded-host: localhost:8000",
        "x-forwarded-for: 127.0.0.1",
        "connection: close",
        "content-length: 256",
    ]


def test_targets_are_not_normalised(proxy, upstream):
    for target in (
        *("/", "/docs", "/redoc", "/openapi.json", "/docs/oauth2-redirect", "/v1/models/"),
        *("/a%2Fb/%7e/%2e%2e/../c//d;e", "/line%0Abreak", "/%FF", "/%zz", "/a#b"),
        "/q?a=%20+b&a=&c=%2f&&d=[1]?",
    ):
        connection = send(proxy, f"GET {target}")
        call = upstream.take()
        assert call.line == f"GET {target} HTTP/1.1"
        assert call.header("content-length") is call.header("transfer-encoding") is None
        call.answer(418, body=b"upstream")
        response = read_head(connection)
        assert (response.status, response.read()) == (418, b"upstream")


def test_an_answer_arrives_as_sent_but_for_hop_by_hop_headers(proxy, upstream):
    body, large = gzip.compress(EVERY_BYTE), "x" * 20_000
    kept = ["set-cookie: a=1", "server: theirs", "set-cookie: b=2", "content-encoding: gzip"]
    kept += ["x-latin: caf\xe9", f"x-large: {large}"]
    connection = send(proxy, "GET /file", "Accept-Encoding: gzip, br")
    call = upstream.take()
    assert call.header("accept-encoding") == "gzip, br"
    call.answer(299, *kept, "Connection: X-Hop", "X-Hop: 1", "Keep-Alive: timeout=5", body=body)
    response = read_head(connection)
    assert (response.status, response.read()) == (299, body)
    found = [f"{name}: {value}" for name, value in response.getheaders()]
    assert found == [f"content-length: {len(body)}", *kept]


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304), ("DELETE", 204)])
def test_an_answer_without_a_body_leaves_the_connection_usable(proxy, upstream, method, status):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(proxy.http.request, method, "/file")
        upstream.take().start(status, *(["Content-Length: 12"] if status != 204 else []))
        response = asked.result()
    assert (response.status_code, response.content) == (status, b"")
    assert response.headers.get("content-length") == ("12" if method == "HEAD" else None)
    same_connection = response.extensions["network_stream"]
    assert proxy.http.get("/health").extensions["network_stream"] is same_connection


def test_hop_by_hop_headers_stop_here_and_forwarding_headers_are_extended(proxy, upstream):
    hops = ["Connection: X-Hop, Upgrade", "X-Hop: 1", "Upgrade: h2c", "Keep-Alive: 5", "TE: gzip"]
    hops += ["Proxy-Authorization: Basic abc", "Trailer: X", "Expect: 100-continue"]
    earlier = ["X-Forwarded-For: 192.0.2.1", "X-Forwarded-For: 192.0.2.2", "Via: 1.1 edge"]
    earlier += ["X-Forwarded-Proto: https", "X-Forwarded-Host: llm.example", "Forwarded: for=a"]
    send(proxy, "POST /x", *hops, *earlier, "X-Title: caf\xe9", "Content-Length: 2", body=b"{}")
    call = upstream.take_whole()
    found = dict(call.headers)
    assert call.body == b"{}"
    assert found.pop("via").startswith("1.1 edge, 1.1 inferpulse-")
    assert found == {
        "host": f"127.0.0.1:{upstream.port}",
        "connection": "close",
        "content-length": "2",
        "forwarded": "for=a, for=127.0.0.1",
        "x-forwarded-for": "192.0.2.1, 192.0.2.2, 127.0.0.1",
        "x-forwarded-proto": "https",
        "x-forwarded-host": "llm.example",
        "x-title": "caf\xe9",
    }


def test_a_length_that_did_not_frame_the_body_is_not_passed_on(proxy, upstream):
    connection = send(proxy, "POST /x", "Content-Length: 1", CHUNKED, body=as_chunk("whole"))
    call = upstream.take()
    connection.sendall(as_chunk(""))
    assert (call.header("content-length"), call.read_body()) == (None, b"whole")


def test_inference_routes_ask_for_an_answer_that_can_be_read(proxy, upstream):
    def timeline_of(body, *headers):
        connection = send(proxy, f"POST {CHAT}", "Accept-Encoding: gzip", "Content-Length: 0")
        call = upstream.take()
        assert call.header("accept-encoding") == "identity"
        call.answer(200, "Content-Type: application/json", *headers, body=body)
        response = read_head(connection)
        assert response.read() == body
        return proxy.ended(response.getheader("x-pulse-request-id"))

    plain = json.dumps(COMPLETION).encode()
    assert timeline_of(plain)["output_tokens"] == 3
    regardless = timeline_of(gzip.compress(plain), "Content-Encoding: gzip")
    assert (regardless["unparsed"], regardless["output_tokens"]) == (None, 3)


def test_redirects_are_not_followed_and_cookies_are_not_kept(start_proxy, upstream):
    # A name, since cookie jars ignore addresses anyway.
    origin = f"http://localhost:{upstream.port}"
    proxy = start_proxy(origin)
    for location, expected in {
        f"{origin}/next?a=1": "/next?a=1",
        f"{origin}//other.example": f"{origin}//other.example",
        f"{origin}0/next": f"{origin}0/next",
        "/next": "/next",
    }.items():
        connection = send(proxy, "GET /first")
        call = upstream.take()
        assert (call.line, call.header("cookie")) == ("GET /first HTTP/1.1", None)
        call.answer(307, f"Location: {location}", "Set-Cookie: user=first")
        response = read_head(connection)
        assert (response.status, response.getheader("location")) == (307, expected)


def test_only_the_upstream_is_reached(start_proxy, upstream, monkeypatch, request):
    other = StandIn()
    request.addfinalizer(other.close)
    there = f"127.0.0.1:{other.port}"
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, other.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    proxy = start_proxy()
    for target in ("/x", f"//{there}/x", f"/@{there}/x", f"/\\{there}/x"):
        send(proxy, f"GET {target}", host=there)
        call = upstream.take()
        assert call.line == f"GET {target} HTTP/1.1"
        assert call.header("host") == f"127.0.0.1:{upstream.port}"
    for line in (f"GET {other.url}/x", f"GET @{there}/x", "OPTIONS *"):
        assert read_head(send(proxy, line)).status == 400
    assert read_head(send(proxy, f"CONNECT {there}")).status == 501
    assert (other.polls, other.waiting.qsize(), upstream.waiting.qsize()) == (0, 0, 0)


@pytest.mark.parametrize(
    ("headers", "status", "code"),
    [
        (["Connection: Upgrade", "Upgrade: WebSocket"], 501, "not_supported"),
        (["X-Odd: a\x01b"], 400, "bad_header"),
    ],
)
def test_what_cannot_be_carried_is_refused_with_the_cause(proxy, upstream, headers, status, code):
    response = read_head(send(proxy, "GET /v1/realtime", *headers))
    assert (response.status, json.load(response)["error"]["code"]) == (status, code)
    assert upstream.waiting.empty()


def test_each_piece_crosses_before_the_next_is_sent_in_both_directions(proxy, upstream):
    connection = send(proxy, "POST /duplex", CHUNKED, body=as_chunk("up 1"))
    call = upstream.take()
    assert call.read_chunk() == b"up 1"
    call.start(200, CHUNKED)
    response = read_head(connection)
    for turn in (b"2", b"3"):
        call.send(as_chunk(b"down " + turn))
        assert response.read(6) == b"down " + turn
        connection.sendall(as_chunk(b"up " + turn))
        assert call.read_chunk() == b"up " + turn
    connection.sendall(as_chunk(""))
    assert call.read_chunk() == b""
    call.send(as_chunk(""))
    assert response.read() == b""


def test_a_stream_is_tracked_as_it_passes(proxy, upstream):
    _, response, call = open_stream(proxy, upstream)
    assert proxy.reached("stream", "first_token_produced")["outcome"] is None
    rest = STOP + usage(7, 1) + DONE
    call.send(as_chunk(rest) + as_chunk(""))
    assert response.read() == rest.encode()
    timeline = proxy.ended("stream")
    assert (*ending(timeline), timeline["input_tokens"]) == ("completed", "stop", 7)


def test_an_http_1_0_client_gets_a_stream_without_chunk_markers(proxy, upstream):
    connection = proxy.connect()
    connection.sendall(f"POST {CHAT} HTTP/1.0\r\nContent-Length: 0\r\n\r\n".encode())
    call = upstream.take()
    call.start(200, SSE, CHUNKED)
    call.send(as_chunk(TOKEN) + as_chunk(STOP) + as_chunk(""))
    assert connection.makefile("rb").read().endswith(f"\r\n\r\n{TOKEN}{STOP}".encode())


def write_until_blocked(connection):
    written, block = 0, bytes(2**16)
    connection.setblocking(False)
    while written < FLOOD_BYTES and select.select([], [connection], [], 0.5)[1]:
        written += connection.send(block)
    connection.settimeout(30)
    return written


def test_a_client_that_does_not_read_holds_the_upstream_back(proxy, upstream):
    connection = send(proxy, "GET /large")
    call = upstream.take()
    call.start(200, f"Content-Length: {FLOOD_BYTES}")
    written = write_until_blocked(call.connection)
    assert 0 < written < FLOOD_BYTES / 2
    assert read_head(connection).read(written) == bytes(written)


@pytest.mark.parametrize("path", [CHAT, "/api/blobs/large"])
def test_an_upstream_that_does_not_read_holds_the_client_back(proxy, upstream, path):
    connection = send(proxy, f"POST {path}", f"Content-Length: {FLOOD_BYTES}")
    written = write_until_blocked(connection)
    assert 0 < written < FLOOD_BYTES / 2
    call = upstream.take()
    assert call.header("content-length") == str(FLOOD_BYTES)
    assert call.file.read(written) == bytes(written)
    connection.shutdown(socket.SHUT_RDWR)
    assert call.hung_up()


@pytest.mark.parametrize(
    ("host", "is_foreign"),
    [
        *((name, True) for name in ("evil.example:8000", "localhost.evil.example", "10.0.0.7")),
        *((name, False) for name in ("LOCALHOST:8000", "127.0.0.1:8000", "[::1]:8000")),
    ],
)
def test_the_upstream_sees_a_foreign_host_and_can_refuse_it(proxy, upstream, host, is_foreign):
    send(proxy, "GET /api/tags", host=host)
    seen = [value for name, value in upstream.take().headers if name == "host"]
    assert seen == [host if is_foreign else f"127.0.0.1:{upstream.port}"]


@pytest.mark.parametrize(
    "odd", [["Connection: Upgrade", "Upgrade: h2c"], ["Host: twice"]], ids=["upgrade", "invalid"]
)
def test_an_odd_request_after_ordinary_ones_is_read_like_a_first(proxy, upstream, odd):
    connection = send(proxy, "GET /first")
    upstream.take().answer(204)
    assert read_head(connection).status == 204
    head = "\r\n".join(["POST /x HTTP/1.1", "Host: localhost", *odd, "Content-Length: 2"])
    connection.sendall(f"{head}\r\n\r\n{{}}".encode())
    if "Upgrade: h2c" in odd:
        assert upstream.take_whole().body == b"{}"
    else:
        assert read_head(connection).status == 400


@pytest.mark.parametrize(
    "start",
    [
        "",
        "GET /x HTTP/1.1\r\nHost: x\r\n\r\n",
        f"POST /x HTTP/1.1\r\nHost: x\r\n{CHUNKED}\r\n\r\n0\r\n",
    ],
    ids=["a head", "a pipelined head", "trailers"],
)
def test_headers_without_end_do_not_fill_memory(proxy, start):
    connection = proxy.connect()
    line = "" if start.startswith("POST") else "GET /y HTTP/1.1\r\n"
    connection.sendall(f"{start}{line}X-Long: ".encode())
    with pytest.raises(ConnectionError):
        connection.sendall(b"x" * FLOOD_BYTES)


def test_an_interim_answer_and_trailers_are_dropped(proxy, upstream):
    connection = send(proxy, "GET /x")
    call = upstream.take()
    call.start(103, "Link: </a>")
    call.start(200, CHUNKED)
    call.send(as_chunk("body") + b"0\r\nX-Late: 1\r\n\r\n")
    response = read_head(connection)
    assert (response.status, response.read()) == (200, b"body")
    assert response.getheader("link") is response.getheader("x-late") is None


def test_pieces_stay_in_order_when_a_send_has_to_wait_for_the_client(proxy, upstream):
    connection = send(proxy, "GET /large")
    call = upstream.take()
    call.start(200, CHUNKED)
    response, pieces = read_head(connection), [b"%07d\n" % n * 512 for n in range(8000)]

    def write():
        for piece in [*pieces, b""]:
            call.send(as_chunk(piece))

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        wait_until(lambda: not select.select([], [call.connection], [], 0.2)[1])
        assert response.read() == b"".join(pieces)
        writing.result()
