import os
import re
import termios

from inferpulse_app.client.node import NodeClient
from tests.cli.running import (
    HOSTILE,
    Running,
    fail_request,
    hold_request,
    nothing_listening,
    play_slow_request,
    run,
    run_in_process,
    without_styles,
)
from tests.support.fake_nvml import GIB
from tests.support.waiting import wait_until


def test_in_a_pipe_it_prints_once_and_leads_to_the_slow_and_the_failed(fake_driver, serve, clock):
    fake_driver.gpus[1].power_mw = -3
    server = serve(clock=clock)
    server.post()
    requests = [play_slow_request(server, clock), fail_request(server), hold_request(server, "on")]
    wait_until(lambda: [d["status"] for d in server.state()["devices"]] == ["ok", "ok"])
    result = run("top", "--url", server.url)
    assert (result.code, result.err) == (0, "")
    for timeline in requests:
        assert re.search(f"{timeline['id']}.*\n  {re.escape(timeline['explanation'])}", result.out)
    assert "4 received, 2 completed, 1 failed" in result.out
    assert "1 in flight, ? running, ? waiting" in result.out
    assert "GPU 0     ok, 60.0 GiB of 80.0 GiB, 85% busy, 350 W, 61 C" in result.out
    assert "GPU 1     ok, 60.0 GiB of 80.0 GiB, 85% busy, ? W, 61 C" in result.out
    assert "\x1b" not in result.out


def test_it_says_what_binds_a_gpu_and_whose_memory_it_is(fake_driver, serve):
    first, second = fake_driver.gpus[:2]
    first.run({os.getpid(): 20 * GIB, 1: 40 * GIB})
    second.gpm, second.name = 0, b"NVIDIA GB10"
    server = serve(gpu_interval="20ms")
    wait_until(lambda: [d["workload"] for d in server.state()["devices"]][:1] == ["compute_bound"])
    out = run("top", "--url", server.url).out
    assert "60.0 GiB of 80.0 GiB (40.0 GiB held by neighbours), 85% busy" in out
    assert "compute bound: SM 79%, tensor 76%, memory bandwidth 14%\nGPU 1" in out
    assert (out.count("SM "), out.count("(the host's memory)")) == (1, 1)


def test_a_request_that_ends_between_two_queries_is_listed_once(serve, monkeypatch):
    server, ask = serve(), NodeClient.requests
    ending, staying = hold_request(server, "ending"), hold_request(server, "staying")

    async def ask_and_let_it_end(node, wanted):
        listed = await ask(node, wanted)
        server.open_gate("ending")
        server.ended("ending")
        return listed

    monkeypatch.setattr(NodeClient, "requests", ask_and_let_it_end)
    (node,) = run_in_process("top", "--url", server.url, "--json").json["nodes"]
    listed = [(name, one["id"]) for name, some in node["requests"].items() for one in some]
    assert listed == [("in_flight", staying["id"]), ("slowest", ending["id"])]


def test_several_nodes_with_one_down_and_one_that_wants_another_token(serve):
    well, draining, locked = serve(), serve(), serve(admin_token="another")
    failed = fail_request(draining)
    draining.admin.post("/pulse/drain")
    with nothing_listening() as down:
        urls = [
            word for url in (well.url, draining.url, down, locked.url) for word in ("--url", url)
        ]
        text, nodes = (
            run_in_process("top", *urls),
            run_in_process("top", *urls, "--json").json["nodes"],
        )
        assert [run_in_process("top", *urls[:end]).code for end in (2, 4, 6, 8)] == [0, 1, 3, 4]
        assert "down" in run_in_process("top", "--url", down).out
    assert [node["status"] for node in nodes] == ["accepting", "draining", "down", "unknown"]
    assert (nodes[2]["state"], nodes[2]["requests"]) == (None, None)
    assert nodes[1]["requests"]["failed"][0]["id"] == failed["id"]
    assert text.out.splitlines()[3].split() == [down, "down", *"???????"]
    assert f"{down} cannot be reached: connection refused" in text.out
    assert f"127.0.0.1:{draining.port} {failed['explanation']}" in text.out


def test_on_a_terminal_it_follows_the_node_fits_the_screen_and_quits(serve):
    server = serve()
    server.pulse.emit("warning_raised", key="k", message=HOSTILE)
    for _ in range(8):
        server.post()
        server.post(json={}, status=400)
    with Running("top", "--url", server.url, "--interval", "100ms", size=(80, 24)) as top:
        top.wait_for_output("accepting")
        failed = fail_request(server)
        top.wait_for_output(failed["id"])
        server.close()
        top.wait_for_output("connection refused")
        os.write(top.terminal, b"q")
        result = top.wait()
        assert termios.tcgetattr(top.terminal)[3] & termios.ECHO
    assert (result.code, result.err) == (0, "")
    frame = next(f for f in result.out.split("\x1b[H") if failed["id"] in f)
    rows = without_styles(frame).replace("\r", "").split("\n")
    assert len(rows) == 24
    assert max(map(len, rows)) <= 80
    assert {"Slowest", "Rejected, newest first"} <= {row.strip() for row in rows}
    assert "[bold red]x[/]:smile:" in frame
    assert not re.search("\x1b]0|\x1b\\[2J|\x07|\x9b|\u202e", result.out)
    assert "\x1b[?1049l" in result.out
