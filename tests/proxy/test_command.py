import base64
import json
import re
import select
import signal

import pytest
from click.testing import CliRunner

from inferpulse_app.commands.proxy import proxy as command
from tests.proxy.sending import PROXY, open_stream, send
from tests.proxy.stand_in import CHUNKED, SSE, as_chunk, read_head
from tests.support.client import CHAT
from tests.support.frames import DONE, STOP, TOKEN
from tests.support.servers import ProcessServer
from tests.support.waiting import wait_until


def error_of(*arguments, **env):
    result = CliRunner().invoke(command, arguments, env=env)
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    return line


def with_file_limit(option, url):
    return ["sh", "-c", f'ulimit {option} && exec "$@"', "sh", *PROXY, url]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("localhost:8080", "starts with http://"),
        ("user:secret@localhost", "starts with http://"),
        ("ftp://user:secret@localhost", "starts with http://"),
        ("http://", "valid host and port"),
        ("http://user:secret", "valid host and port"),
        ("http://user:secret@localhost:99999", "valid host and port"),
        ("http://user:secret@[::1", "valid host and port"),
        ("http://localhost:8080/v1", "no path"),
        ("http://localhost:8080?key=secret", "no path"),
    ],
)
def test_a_bad_upstream_is_explained_in_one_line_and_not_quoted(url, cause):
    line = error_of("--upstream", url)
    assert "--upstream" in line
    assert cause in line
    assert "secret" not in line


def test_a_bad_setting_or_a_taken_port_is_explained_in_one_line(upstream):
    arguments = "--upstream", upstream.url, "--port", str(upstream.port)
    assert "INFERPULSE_MAX_QUEUE" in error_of(*arguments, INFERPULSE_MAX_QUEUE="many")
    assert f"127.0.0.1 port {upstream.port}: Address already in use" in error_of(*arguments)
    assert "--host" in error_of(*arguments, "--host", "")


def test_sigterm_lets_a_stream_finish_refuses_new_work_and_exits_with_0(upstream, tmp_path):
    with ProcessServer([*PROXY, upstream.url], tmp_path) as proxy:
        proxy.wait_until_ready()
        assert f"listening on {proxy.url}, in front of {upstream.url}." in proxy.log
        assert proxy.state()["companion"]["placement"] == "process"
        _, response, call = open_stream(proxy, upstream)
        proxy.terminate()
        wait_until(lambda: proxy.health()[1] == "draining")
        assert proxy.post().status_code == 503
        call.send(as_chunk(STOP + DONE) + as_chunk(""))
        assert response.read() == (STOP + DONE).encode()
        assert proxy.process.wait(30) == 0
        assert "Traceback" not in proxy.log


def test_an_untracked_request_that_never_ends_does_not_spoil_the_exit(upstream, tmp_path):
    # The export's timeout only puts off the forced exit, for a loaded machine.
    settings = {"drain_timeout": 0, "export_timeout": 30}
    with ProcessServer([*PROXY, upstream.url], tmp_path, **settings) as proxy:
        send(proxy.wait_until_ready(), "GET /download")
        call = upstream.take()
        proxy.terminate()
        assert proxy.process.wait(30) == 0
        assert call.hung_up()
        assert "Traceback" not in proxy.log


def test_secrets_reach_the_upstream_and_no_log_event_or_error(upstream, tmp_path):
    url = upstream.url.replace("//", "//user:secret%40word@")
    basic = base64.b64encode(b"user:secret@word").decode()
    with ProcessServer([*PROXY, url], tmp_path) as proxy:
        proxy.wait_until_ready()
        events = proxy.follow_events()
        headers = "Authorization: Bearer secret", "Content-Length: 8"
        request = proxy, f"POST {CHAT}?key=secret", *headers
        connection = send(*request, body=b'"secret"')
        call = upstream.take_whole()
        assert [v for name, v in call.headers if name == "authorization"] == [f"Basic {basic}"]
        call.send("secret\r\n\r\n")
        bodies = [read_head(connection).read()]
        open_stream(proxy, upstream)[2].close()
        upstream.go_down()
        bodies.append(read_head(send(*request, body=b'"secret"')).read())
        events.wait_for("request_failed", count=3)
        events.wait_for("warning_raised", key="check:upstream")
        proxy.process.send_signal(signal.SIGINT)
        assert proxy.process.wait(30) == 0
        assert not re.search(f"secret|{basic}|Traceback|ERROR", f"{proxy.log} {events} {bodies}")


def test_streams_are_limited_neither_by_a_pool_nor_by_the_soft_file_limit(upstream, tmp_path):
    streams = 150
    with ProcessServer(with_file_limit("-Sn 128", upstream.url), tmp_path) as proxy:
        proxy.wait_until_ready()
        connections = [proxy.send_raw(number) for number in range(streams)]
        for call in [upstream.take_whole() for _ in connections]:
            call.start(200, SSE, CHUNKED)
            call.send(as_chunk(TOKEN))
        for connection in connections:
            assert read_head(connection).read(len(TOKEN)) == TOKEN.encode()
        assert proxy.state()["in_flight"] == streams


def test_the_hard_file_limit_is_printed_and_named_when_it_is_reached(upstream, tmp_path):
    with ProcessServer(with_file_limit("-n 64", upstream.url), tmp_path) as proxy:
        proxy.wait_until_ready()
        assert "up to 64;" in proxy.log
        idle = [proxy.connect() for _ in range(64)]

        def exhausted():
            idle.append(proxy.connect())  # a check that ends leaves its descriptor free
            return "check 'upstream' raised OSError" in proxy.log

        wait_until(exhausted)
        for connection in idle[:4]:
            connection.sendall(b"GET /x HTTP/1.1\r\nHost: localhost\r\n\r\n")
        answered, _, _ = select.select(idle[:4], [], [], 30)
        response = read_head(answered[0])
        assert response.status == 503
        assert json.load(response)["error"]["code"] == "too_many_connections"
        for connection in idle:
            connection.close()
        assert wait_until(lambda: proxy.health()[0] == 200)


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [([], []), (["--allow-host", "LLM.example"], ["llm.example:443"]), (["--allow-host=*"], None)],
)
def test_a_host_that_is_allowed_becomes_the_upstreams_own(upstream, tmp_path, flags, allowed):
    with ProcessServer([*PROXY, upstream.url, *flags], tmp_path) as proxy:
        proxy.wait_until_ready()
        for host in ("llm.example:443", "evil.example"):
            send(proxy, "GET /api/tags", host=host)
            is_allowed = allowed is None or host in allowed
            assert (upstream.take().header("host") != host) == is_allowed
