"""`--url` more than once, and a name that resolves to every replica."""

import os
import re
from ipaddress import ip_address

import pytest
import trustme

import inferpulse
from inferpulse.schema.timeline import SavedEvent
from inferpulse_app.client.address import parse_address
from inferpulse_app.client.node import NodeClient
from inferpulse_app.records.schema import parse
from inferpulse_app.views.events import event_line
from tests.cli.network import NAME, in_ipv6
from tests.cli.night import ids, rows_of
from tests.cli.running import Running, nothing_listening, run, run_in_process, without_styles
from tests.support.client import TOKEN
from tests.support.scripted_app import create_app
from tests.support.servers import ProcessServer, ThreadServer
from tests.support.system_programs import program
from tests.support.waiting import free_port, wait_until

NO_TOKEN = {"INFERPULSE_ADMIN_TOKEN": None}
BALANCER = """
listen llm
    mode http
    bind 127.0.0.1:{front}
    balance roundrobin
    server a 127.0.0.1:{a}
    server b 127.0.0.1:{b}
"""


def nodes_at(url, **env):
    nodes = run_in_process("top", "--url", url, "--json", **env).json["nodes"]
    return [(node["node"], node["status"]) for node in nodes]


def requests_by_tenant(usage):
    return {row["tenant"]: row["requests"] for row in usage["tenants"]}


def test_a_request_is_found_on_whichever_node_served_it_with_every_attempt(night):
    found = run_in_process("explain", "retried", *night.urls, "--json").json
    assert ids([found, *found["other_attempts"]]) == ids(night.attempts)
    assert (found["node"], found["partial"]) == ("gpu-b", False)
    shown = run_in_process("explain", "retried", *night.urls).out
    assert "\nNode      gpu-b\n" in shown
    assert "caller's request id retried" in shown
    for attempt in night.attempts[1:]:
        assert re.search(f"{attempt['id']}.*\n  {attempt['node']} ", shown)
    assert "There are more" not in shown
    assert "There are more" in run_in_process("explain", "retried", *night.urls, "--limit", 1).out


def test_the_node_that_served_a_request_gives_its_events_though_another_has_its_row(night):
    urls = ["--url", night.b.url, "--url", night.a.url]
    found = run_in_process("explain", "slow", *urls, "--json").json
    assert found["events"] == night.slow["events"] != []


def test_a_run_that_both_nodes_report_counts_once(night):
    for node in (night.a, night.b):
        assert "gpu-0" in node.admin.get("/pulse/usage?by=node").text
    usage = run_in_process("usage", *night.urls, "--json").json
    assert requests_by_tenant(usage) == {"batch": 2, "chat": 1, "other": 1, None: 1}
    assert [part["node"] for part in usage["by_node"]] == ["gpu-0", "gpu-a", "gpu-b"]
    history = run_in_process("report", *night.urls, "--json").json["history"]
    assert (history["outcomes"]["completed"], history["outcomes"]["failed"]) == (4, 1)
    listed = run_in_process("explain", *night.urls, "--json").json
    assert listed["overview"]["requests"] == history["overview"]["requests"] == 5
    assert len(set(ids(listed["slowest"]))) == len(listed["slowest"]) == 4
    assert run_in_process("top", *night.urls).out.count(f"\n{night.long['id']}") == 1


def test_every_screen_names_its_nodes(night):
    for command in ("explain", "usage", "report", "top"):
        assert f"gpu-a (127.0.0.1:{night.a.port})" in run_in_process(command, *night.urls[:2]).out
        shown = run_in_process(command, *night.urls).out
        assert all(name in shown for name in ("gpu-0", "gpu-a", "gpu-b")), shown
    assert "gpu-0 1 0 28,000 1" in " ".join(rows_of(run_in_process("usage", *night.urls).out))
    assert "gpu-a 2 1 0 3.0 s 3.0 s 10.0 s" in rows_of(run_in_process("report", *night.urls).out)
    received = event_line(
        parse(night.slow["events"][0], SavedEvent).value, "now", node="gpu-a"
    ).plain
    assert re.fullmatch(r"now gpu-a \w+ request_received .*caller_request_id=slow.*", received)
    with Running("resume", *night.urls[:2], size=(100, 24)) as resume:
        assert resume.wait().out.startswith(f"gpu-a (127.0.0.1:{night.a.port}): Resumed.")


def test_a_node_that_does_not_answer_is_named_and_the_answer_is_partial(night):
    with nothing_listening() as down:
        urls = [*night.urls, "--url", down]
        warning = f"{down} cannot be reached: connection refused. The answer is partial."
        for *command, code in (("explain", "slow", 0), ("explain", 3), ("usage", 3), ("report", 3)):
            result, answer = (run_in_process(*command, *urls, *more) for more in ([], ["--json"]))
            assert (result.code, result.err) == (code, f"inferpulse: {warning}\n")
            assert f"{down} is left out, so this is partial" in result.out
            assert (answer.code, answer.json["partial"]) == (code, True)
            assert [node["node"] for node in answer.json["nodes"]] == ["gpu-a", "gpu-b", None]
        as_csv = run_in_process("usage", *urls, "--csv")
        assert (len(as_csv.out.splitlines()), warning in as_csv.err) == (5, True)
        # The node that is down may have it.
        assert down in run_in_process("explain", "nobody", *urls).failed(3)
    assert "gpu-b" in run_in_process("explain", "nobody", *night.urls).failed(5)


def test_nodes_are_asked_side_by_side(night, monkeypatch):
    ask, waiting, together = NodeClient.usage, set(), []

    async def ask_and_note_overlap(node, *question):
        waiting.add(node)
        answer = await ask(node, *question)
        together.append(len(waiting))
        waiting.remove(node)
        return answer

    monkeypatch.setattr(NodeClient, "usage", ask_and_note_overlap)
    assert run_in_process("usage", *night.urls).code == 0
    assert together == [2, 1]


def test_a_name_stands_for_every_replica_and_a_node_with_two_addresses_is_one(night, service):
    hosts = [service.add(node).host for node in (night.a, night.b, night.a)]
    service.resolve_to(*hosts, down := service.add_refusing())
    assert nodes_at(service.url) == [("gpu-a", "accepting"), ("gpu-b", "accepting"), (None, "down")]
    result = run_in_process("usage", "--url", service.url, "--url", night.b.url, "--json")
    assert sum(requests_by_tenant(result.json).values()) == 5
    addresses = [f"http://{host}:{service.port}/pulse" for host in (*hosts[:2], down)]
    assert [node["url"] for node in result.json["nodes"]] == addresses
    assert f"{down}:{service.port} cannot be reached" in result.err
    service.resolve_to(*hosts[:2])
    assert (
        "2 addresses, and this goes to only one"
        in run_in_process("resume", "--url", service.url).err
    )
    service.resolve_to()
    assert "no such host" in run_in_process("usage", "--url", service.url).failed(3)


def test_ipv4_and_ipv6_addresses_of_the_same_nodes(night, service):
    a, b = (service.add(node).host for node in (night.a, night.b))
    refusing = [service.add_refusing() for _ in range(3)]
    both, down = [("gpu-a", "accepting"), ("gpu-b", "accepting")], (None, "down")
    for ipv4, ipv6, expected in (
        ([a, b], [a, b], both),
        ([a, b], refusing[:2], both),
        ([a, b, refusing[0]], refusing, [*both, down]),
        (refusing[:1], refusing[:1], [down]),
        ([a], refusing[:2], [both[0], down, down]),
    ):
        service.resolve_to(*ipv4, *map(in_ipv6, ipv6))
        assert nodes_at(service.url) == expected
    service.resolve_to(a, in_ipv6(refusing[0]))
    result = run_in_process("top", "--url", service.url, "--json")
    assert (result.code, result.json["nodes"][0]["url"]) == (0, f"http://{service.url}/pulse")


def test_the_generated_token_goes_to_localhost_and_to_no_other_name(night, service, tmp_path):
    (tmp_path / "admin-token").write_text(TOKEN)
    env, host = {"INFERPULSE_STATE_DIR": tmp_path, **NO_TOKEN}, service.add(night.a).host
    service.resolve_to(host)
    assert "only to localhost" in run_in_process("usage", "--url", service.url, **env).failed(4)
    service.resolve_to(host, in_ipv6(service.add_refusing()), name="localhost")
    assert nodes_at(f"localhost:{service.port}", **env) == [("gpu-a", "accepting")]
    assert not parse_address("localhost").at(ip_address("192.0.2.1")).is_loopback


def test_each_replica_is_asked_under_the_name_that_its_certificate_has(serve, service, tmp_path):
    authority, certificate, hosts_seen = trustme.CA(), tmp_path / "server.pem", set()
    authority.issue_cert(NAME).private_key_and_cert_chain_pem.write_to_path(certificate)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")

    def start(name):
        config = inferpulse.Config(admin_token=TOKEN, node_name=name, history=False)
        app = inferpulse.Middleware(create_app(), config)

        async def noting_the_host(scope, receive, send):
            hosts_seen.update(value for key, value in scope.get("headers", ()) if key == b"host")
            await app(scope, receive, send)

        server = ThreadServer(noting_the_host, ssl_certfile=certificate)
        service.resources.callback(server.close)
        return service.add(server).host

    service.resolve_to(start("one"), start("two"))
    top = ["top", "--url", f"https://{service.url}", "--json"]
    nodes = run(*top, SSL_CERT_FILE=tmp_path / "authority.pem").json["nodes"]
    assert [(node["node"], node["error"]) for node in nodes] == [("one", None), ("two", None)]
    assert hosts_seen == {service.url.encode()}
    assert all("not trusted" in node["error"] for node in run_in_process(*top).json["nodes"])


def test_tail_follows_replicas_that_come_and_go_and_gives_each_event_once(night, service):
    first, again, second = (service.add(node) for node in (night.a, night.a, night.b))
    service.resolve_to(first.host, again.host)

    def emit_and_see(node, n):
        node.pulse.emit("custom.mark", n=n)
        tail.wait_for_output(f"n={n}\n")

    with Running("tail", "--url", service.url, "--kind", "custom.mark") as tail:
        tail.wait_for_output("Following")
        emit_and_see(night.a, 1)
        night.b.pulse.emit("custom.mark", n=2)  # before the name lists it
        service.resolve_to(first.host, again.host, second.host)
        tail.wait_for_output(f"Following gpu-b ({second.address})")
        tail.wait_for_output("n=2\n")
        # Its other address takes over, from where the first stopped.
        first.cut()
        emit_and_see(night.a, 3)
        service.resolve_to(again.host)
        emit_and_see(night.b, 4)
        second.cut()
        tail.wait_for_output(f"gpu-b ({second.address}) is gone")
        result = tail.interrupt()
    marks = re.findall(r"(?m) (\S+) custom.mark n=(\d)$", result.out)
    assert marks == [("gpu-a", "1"), ("gpu-b", "2"), ("gpu-a", "3"), ("gpu-b", "4")]
    assert (result.code, "gap" in result.out, "Traceback" in result.err) == (130, False, False)


def test_tail_finds_a_request_on_any_node_and_names_one_that_is_down(night):
    with nothing_listening() as down:
        arguments = ["tail", *night.urls, "--url", down, "--request", "slow", "--json"]
        with Running(*arguments) as tail:
            wait_until(lambda: len(tail.objects) == len(night.slow["events"]), 60)
            assert tail.objects == [{**event, "node": "gpu-a"} for event in night.slow["events"]]
            tail.wait_for_output(f"{down} cannot be reached: connection refused. Its events are")
    assert "no longer kept" in run_in_process("tail", *night.urls, "--request", "long").failed(5)


def test_top_shows_replicas_as_they_come_and_go(night, service):
    first, second = service.add(night.a), service.add(night.b)

    def wait_for_screen(pattern):
        def last_whole_frame():
            return without_styles("".join(top.out.split("\x1b[H")[-2:-1]))

        wait_until(lambda: re.search(pattern, last_whole_frame()), 60, pattern)

    with Running("top", "--url", service.url, "--interval", "100ms", size=(120, 30)) as top:
        wait_for_screen("no such host")
        service.resolve_to(first.host, second.host)
        wait_for_screen(rf"gpu-a +accepting .* {first.address} *\r?\ngpu-b +accepting")
        second.cut()
        wait_for_screen(rf"gpu-b +down .* {second.address}")
        service.resolve_to(first.host)
        wait_for_screen(rf"Node +gpu-a \({service.url}\) +accepting")
        os.write(top.terminal, b"q")
        assert top.wait()[::2] == (0, "")


@pytest.mark.system("haproxy")
def test_behind_a_load_balancer_the_answer_is_of_one_node_and_says_so(night, tmp_path):
    front = free_port()
    (tmp_path / "lb.cfg").write_text(BALANCER.format(front=front, a=night.a.port, b=night.b.port))
    with ProcessServer([program("haproxy"), "-db", "-f", "lb.cfg"], tmp_path, port=front) as proxy:
        result = run_in_process("report", "--url", proxy.wait_until_ready().url, "--json")
    (asked,) = re.findall(r"leads to several nodes, and only (\S+) was asked", result.err)
    history = result.json["history"]
    assert {node["node"] for node in history["by_node"]} == {"gpu-0", asked}
    listed = {one["node"] for some in history["requests"].values() for one in some}
    assert listed == {"gpu-0", asked}
