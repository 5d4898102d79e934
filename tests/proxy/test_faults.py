import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.proxy.sending import open_stream, send
from tests.proxy.stand_in import CHUNKED, SSE, as_chunk, read_head
from tests.support.client import CHAT, data_of, ending
from tests.support.frames import DONE, STOP, TOKEN

MESSAGES = [{"role": "user", "content": "hello"}]
UNREACHABLE = "The upstream server cannot be reached."
BROKE = "The upstream server gave no whole, valid answer."
LEFT = ("cancelled", "client_disconnected")


def rest_of_broken(response):
    with pytest.raises(http.client.IncompleteRead) as broken:
        response.read()
    return broken.value.partial


def test_an_upstream_that_is_down_gives_502_in_the_routes_dialect(proxy, upstream):
    upstream.go_down()
    code = "upstream_unreachable"
    as_openai = {"message": UNREACHABLE, "type": "server_error", "param": None, "code": code}
    for path, body in {
        CHAT: {"error": as_openai},
        "/v1/messages": {"type": "error", "error": {"type": "api_error", "message": UNREACHABLE}},
        "/completion": {"error": {"code": 502, "message": UNREACHABLE, "type": code}},
        "/api/chat": {"error": UNREACHABLE},
        "/generate": {"error": UNREACHABLE, "error_type": "incomplete_generation"},
    }.items():
        response = proxy.post(path, {"origin": "http://page.example"})
        assert (response.status_code, response.json()) == (502, body)
        assert response.headers["access-control-allow-origin"] == "http://page.example"
        failed = data_of(proxy.ended(response), "request_failed")
        assert (failed["status_code"], failed["error_type"]) == (502, "UpstreamUnreachable")
    assert proxy.http.get("/v1/models").json() == {"error": as_openai}
    assert proxy.http.get("/api/tags").json() == {"error": UNREACHABLE}
    with pytest.raises(anthropic.InternalServerError, match=UNREACHABLE):
        proxy.anthropic().messages.create(model="m", max_tokens=1, messages=MESSAGES)


def test_the_upstreams_own_502_is_told_apart_from_ours(proxy, upstream):
    proxy.send_raw("theirs")
    upstream.take_whole().answer(502)
    failed = data_of(proxy.ended("theirs"), "request_failed")
    assert (failed["reason"], failed["error_type"]) == ("server_error", None)


@pytest.mark.parametrize(
    "reply", ["", "secret\r\n\r\n", "HTTP/1.1 200 OK\r\nX-Torn", "HTTP/1.1 999 No\r\n\r\n"]
)
def test_no_valid_answer_gives_502_and_the_request_is_not_sent_again(proxy, upstream, reply):
    connection = proxy.send_raw("once")
    call = upstream.take_whole()
    call.send(reply)
    call.close()
    response = read_head(connection)
    assert (response.status, json.load(response)["error"]["message"]) == (502, BROKE)
    assert upstream.waiting.empty()


def test_an_answers_head_without_end_is_given_up(proxy, upstream):
    connection = proxy.send_raw("endless")
    call = upstream.take_whole()
    with pytest.raises(ConnectionError):
        call.send(b"HTTP/1.1 200 OK\r\nX-Long: " + b"x" * 2**28)
    assert read_head(connection).status == 502


def test_an_upstream_that_speaks_no_tls_is_named_as_the_cause(start_proxy, proxy):
    response = start_proxy(f"https://127.0.0.1:{proxy.port}").post()
    assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_tls_failed")


def test_no_connection_is_kept_for_the_upstream_to_close_while_idle(proxy, upstream):
    connection = proxy.send_raw("first")
    call = upstream.take_whole()
    call.start(200, "Content-Length: 0", "Connection: keep-alive")
    assert read_head(connection).status == 200
    assert call.hung_up()


def test_a_refusal_that_comes_before_the_upload_ends_is_passed_on(proxy, upstream):
    connection = send(proxy, f"POST {CHAT}", CHUNKED, body=as_chunk("{"))
    call = upstream.take()
    call.start(413, "Content-Length: 0")
    assert read_head(connection).status == 413
    assert call.file.read() == as_chunk("{")


@pytest.mark.parametrize("fault", [b"", b"not a chunk\r\n"], ids=["closed", "garbled"])
def test_a_break_between_frames_gives_an_error_frame_and_no_clean_end(proxy, upstream, fault):
    _, response, call = open_stream(proxy, upstream)
    call.send(fault) if fault else call.close()
    frame = json.loads(rest_of_broken(response).removeprefix(b"data: "))
    assert frame["error"]["code"] == "upstream_broke"
    assert ending(proxy.ended("stream")) == ("failed", "error_frame")


def test_a_break_in_ollamas_stream_gives_a_line_with_the_error(proxy, upstream):
    first, ndjson = '{"response": "a", "done": false}\n', "Content-Type: application/x-ndjson"
    _, response, call = open_stream(proxy, upstream, "/api/generate", first, ndjson)
    call.close()
    assert json.loads(rest_of_broken(response)) == {"error": BROKE}


@pytest.mark.parametrize("first", [TOKEN + TOKEN[:20], TOKEN + TOKEN[:-1]])
def test_a_break_inside_a_frame_only_breaks_the_connection(proxy, upstream, first):
    _, response, call = open_stream(proxy, upstream, first=first)
    call.close()
    assert rest_of_broken(response) == b""
    assert ending(proxy.ended("stream")) == ("failed", "stream_incomplete")


@pytest.mark.parametrize("framing", [CHUNKED, "Content-Length: 100"])
@pytest.mark.parametrize("path", [CHAT, "/untracked"])
def test_a_break_in_a_plain_body_breaks_the_connection(proxy, upstream, path, framing):
    connection = proxy.send_raw("plain", path)
    call = upstream.take_whole()
    call.start(200, "Content-Type: application/json", framing)
    call.send(as_chunk("{") if framing == CHUNKED else "{")
    response = read_head(connection)
    assert response.read(1) == b"{"
    call.close()
    assert rest_of_broken(response) == b""


def test_where_closing_ends_a_stream_its_frames_tell_the_end_from_a_crash(proxy, upstream):
    def closed_after(frames):
        connection = proxy.send_raw("stream")
        call = upstream.take_whole()
        call.start(200, SSE)
        call.send(frames)
        call.close()
        return read_head(connection)

    assert closed_after(TOKEN + STOP + DONE).read() == (TOKEN + STOP + DONE).encode()
    assert b"upstream_broke" in rest_of_broken(closed_after(TOKEN))


def test_the_official_client_raises_on_a_break(proxy, upstream):
    with ThreadPoolExecutor() as pool:
        create = proxy.openai().chat.completions.create
        asked = pool.submit(create, model="m", messages=MESSAGES, stream=True)
        call = upstream.take_whole()
        call.start(200, SSE, CHUNKED)
        call.send(as_chunk(TOKEN))
        stream = asked.result()
    assert next(stream).choices[0].delta.content == "word"
    call.close()
    with pytest.raises(openai.APIError, match=BROKE):
        next(stream)


@pytest.mark.parametrize("path", [CHAT, "/untracked"])
def test_a_client_that_leaves_before_the_headers_hangs_up_on_the_upstream(proxy, upstream, path):
    connection = proxy.send_raw("waiting", path)
    call = upstream.take_whole()
    connection.close()
    assert call.hung_up()
    if path == CHAT:
        assert ending(proxy.ended("waiting")) == LEFT


def test_a_client_that_leaves_a_silent_stream_hangs_up_on_the_upstream(proxy, upstream):
    connection, _, call = open_stream(proxy, upstream)
    connection.shutdown(socket.SHUT_RDWR)
    assert call.hung_up()
    assert ending(proxy.ended("stream")) == LEFT


def test_an_abandoned_upload_does_not_look_whole_to_the_upstream(proxy, upstream):
    connection = send(proxy, f"POST {CHAT}", CHUNKED, body=as_chunk("{"))
    call = upstream.take()
    assert call.read_chunk() == b"{"
    connection.close()
    assert call.hung_up()


def test_a_request_that_comes_back_to_the_proxy_is_not_sent_round_again(proxy, upstream):
    send(proxy, "GET /x")
    response = read_head(send(proxy, "GET /x", f"Via: {upstream.take().header('via')}, 1.1 edge"))
    assert (response.status, json.load(response)["error"]["code"]) == (508, "loop_detected")
    assert upstream.waiting.empty()


@pytest.mark.parametrize("sent", ['{"choices": [{"mess', ""])
def test_where_closing_ends_a_body_half_of_one_is_not_ended_cleanly(proxy, upstream, sent):
    connection = proxy.send_raw("half")
    call = upstream.take_whole()
    call.start(200, "Content-Type: application/json")
    call.send(sent)
    call.close()
    assert rest_of_broken(read_head(connection)) == sent.encode()
    assert ending(proxy.ended("half")) == ("failed", "stream_incomplete")
