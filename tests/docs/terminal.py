"""Runs a page's commands against real nodes. Each port on the page becomes a free one."""

import csv
import os
import re
import subprocess
import time
from urllib.parse import urlsplit

import yaml

from inferpulse.parsing.times import parse_time
from inferpulse.schema.runs import Launch
from inferpulse.testing import ManualClock
from inferpulse_app.exits import Exit
from tests.cache import own_engine
from tests.cli.running import Running, fail_request, hold_request, nothing_listening, run_in_process
from tests.docs import dry_runs
from tests.planning import own_engine as planned
from tests.proxy.tiny_model import write_model
from tests.steps.own_engine import OwnEngine
from tests.support import system_programs
from tests.support.frames import DONE, STOP, TOKEN
from tests.support.servers import BIN, ProcessServer
from tests.support.waiting import free_port, wait_until

EVERY_PHASE = [
    {"hook": "tokenization_started"},
    {"hook": "tokenization_completed", "prompt_tokens": 194},
    {"hook": "queued", "ahead": 4},
    {"hook": "prefill_started", "prompt_tokens": 194, "cached_tokens": 0},
    {"hook": "tokens", "n": 1},
    TOKEN,
    {"hook": "preempted", "kv_usage": 1.0},
    {"hook": "resumed"},
    {"hook": "tokens", "n": 109},
    STOP,
    DONE,
]


def labels_in(shown):
    """What a sample of output has apart from its data: column heads and each line's first word."""
    return {*re.findall(r"\b[A-Z]{2,}\b", shown), *re.findall(r"(?m)^[A-Za-z]+\b(?!:\d)", shown)}


class Terminal:
    def __init__(self, serve, folder, resources):
        self.serve, self.folder, self.resources = serve, folder, resources
        self.ports, self._node = {}, None

    @property
    def node(self):
        """As a user starts it: with a generated token, in the home folder."""
        if self._node is None:
            self._node = self.serve(admin_token=None, journal_dir=self.folder / "journal")
            self.token = (self.folder / ".local/state/inferpulse/admin-token").read_text().strip()
            self._node.admin.headers["authorization"] = f"Bearer {self.token}"
            self.ports["8000"] = self._node.port
        return self._node

    def moved(self, text):
        def free(port):
            return str(self.ports.setdefault(port[0], free_port()))

        return re.sub(r"\b8\d{3}\b", free, text)

    def shell(self, command):
        assert self.node.health()[0] == 200
        line = self.moved(command.line)
        hosts = re.findall(r"([\w.-]+):(\d+)", line)
        assert hosts == [("localhost", str(self.node.port))], "it must name the node, and no other"
        options = {"capture_output": True, "text": True, "timeout": 60, "check": True}
        return subprocess.run(["sh", "-c", line], env={**os.environ, "no_proxy": "*"}, **options)

    def curl(self, command):
        assert '"status":"accepting"' in self.shell(command).stdout

    def echo(self, command):
        link = urlsplit(self.shell(command).stdout.strip())
        assert link.fragment == f"token={self.token}"
        assert "<title>" in self.node.http.get(link.path).raise_for_status().text

    def _start(self, program, arguments):
        port = self.moved(arguments[arguments.index("--port") + 1])
        server = ProcessServer([program, *map(self.moved, arguments)], self.folder, port=int(port))
        return self.resources.enter_context(server).wait_until_ready(60)

    def llama_server(self, command):
        name, *arguments = command.words
        program = system_programs.program(name)
        write_model(self.folder / arguments[arguments.index("--model") + 1])
        self._start(program, [*arguments, "--offline", "--threads", "1", "--ctx-size", "256"])

    def inferpulse(self, command):
        name, *arguments = command.words[1:]
        given = dry_runs.parse_ours(name, *arguments)
        if name == "serve":
            return dry_runs.serve(command)
        if name in ("proxy", "tail"):
            return getattr(self, f"_{name}")(command, arguments)
        if name in ("plan", "compare"):
            return self._after_two_runs(command)
        if given.get("price"):
            return self._bill(given, arguments)
        if re.search("EVICTED|evicted by", command.shown):
            node = own_engine.start(self.serve, clock := ManualClock(), first_token_target=0.1)
            own_engine.evict_and_change(node, clock, given.get("session"))
            return self._shows_the_same(command, node)
        if re.search("other_prefill|GPU SECONDS", command.shown):
            return self._after_a_long_prompt(command, given.get("any_id") or "chat")
        any_id, expected = given.get("any_id"), 0
        self._play_requests(any_id or "chat")
        if name == "report":
            self._crash()
        elif given.get("urls"):
            self._start_fleet(given["urls"], any_id)
            expected = Exit.OK if any_id else Exit.NO_NODE
            arguments = map(self.moved, arguments)
        else:
            assert not given.get("url"), "this command has its node named for it"
            arguments += ["--url", self.node.url]
        result = run_in_process(name, *arguments, INFERPULSE_ADMIN_TOKEN=None, TZ="UTC")
        assert result.code == expected, result
        missing = labels_in(command.shown) - set(re.findall(r"\w+", result.out))
        assert not missing, result.out
        return None

    def _after_a_long_prompt(self, command, client_id):
        engine = OwnEngine(self.serve, ManualClock())
        engine.send(tenant="chat", name=client_id)
        engine.step(60)
        engine.run_until_done(engine.send(28_000, 1, "batch"))
        engine.finish()
        self._shows_the_same(command, engine.node)

    def _after_two_runs(self, command):
        clock = ManualClock()
        for slots in (8, 4):
            engine = planned.start(self.serve, clock, slots, first_token_target=0.5)
            engine.node.pulse.engine._record_launch(Launch({"max-num-seqs": slots}))
            planned.play(engine, planned.arrivals(8, 35))
            if slots == 8:
                engine.node.close()
        self._shows_the_same(command, engine.node)

    def _shows_the_same(self, command, node):
        result = run_in_process(*command.words[1:], "--url", node.url, TZ="UTC")
        assert result.code == 0, result
        assert not labels_in(command.shown) - set(re.findall(r"\w+", result.out)), result.out

    def _bill(self, given, arguments):
        """Last month, a replica that still runs and one that is retired each served a request."""
        (url,), (retired,) = given["urls"], given["files"]
        clock = ManualClock(parse_time("last month", time.time()) + 2 * 86400)
        gone, live = (
            OwnEngine(self.serve, clock, state_dir=self.folder / name)
            for name in (retired / "pod-1", "live")
        )
        for engine in (gone, live):
            engine.send(output=3, tenant="chat")
            engine.finish()
        gone.node.close()
        result = run_in_process("usage", *(live.node.url if w == url else w for w in arguments))
        assert (result.code, "Idle" in result.out) == (0, True), result
        with open(given["output"], encoding="utf-8-sig") as file:
            (row,) = csv.DictReader(file)
        assert (row["tenant"], row["requests"], float(row["cost"]) > 0) == ("chat", "2", True)

    def _play_requests(self, client_id):
        node = self.node
        if not node.state()["totals"]["received"]:
            fail_request(node)
        if node.health()[0] == 200:
            headers = {"x-request-id": client_id}
            node.ended(node.post(request_headers=headers, stream=True, script=EVERY_PHASE))

    def _crash(self):
        node = self.node
        hold_request(node, "struck")
        node.pulse.engine.died(RuntimeError())
        wait_until(lambda: node.state()["incidents"], what="the incident")
        node.open_gate("struck")
        node.admin.get("/pulse/usage?since=0").raise_for_status()  # which has history written
        journal = (self.folder / "journal").glob
        wait_until(
            lambda: any("node_unavailable" in path.read_text() for path in journal("*.jsonl"))
        )

    def _start_fleet(self, urls, client_id):
        """All but the last are up, and have served a request with that id."""
        for url, letter in zip(urls[:-1], "abcdef", strict=False):
            node = self.serve(admin_token=None, node_name=f"gpu-{letter}")
            node.admin.headers.update(self.node.admin.headers)
            self.ports[url.removeprefix("localhost:")] = node.port
            if client_id:
                fail_request(node, client_id)
        self.ports[urls[-1].removeprefix("localhost:")] = self._refusing_port()

    def _refusing_port(self):
        return self.resources.enter_context(nothing_listening()).rpartition(":")[2]

    def _proxy(self, command, arguments):
        upstream = urlsplit(arguments[arguments.index("--upstream") + 1])
        assert (upstream.hostname, str(upstream.port) in self.ports) == ("127.0.0.1", True)
        proxy = self._start(BIN / "inferpulse", ["proxy", *arguments])
        timeline = proxy.ended(proxy.post("/completion", prompt="a b c", n_predict=2))
        assert timeline["outcome"] == "completed"
        assert "llamacpp:" in proxy.http.get("/metrics").text

    def _tail(self, command, arguments):
        """The node is made to emit the events that the page shows, and they must read the same."""
        node = self.node
        lines = re.findall(r"(?m)\b[a-z_]+(?: \w+=\S+)+$", command.shown)
        assert len(lines) == len(command.shown.splitlines()) > 0
        for line in lines:
            kind, *pairs = line.split()
            node.pulse.emit(kind, **yaml.safe_load("\n".join(pairs).replace("=", ": ")))
        arguments = [*arguments, "--replay", "--url", node.url]
        with Running("tail", *arguments, INFERPULSE_ADMIN_TOKEN=None) as tail:
            for line in lines:
                tail.wait_for_output(f" {line}\n")
