"""A node as its users reach it: over HTTP."""

import contextlib
import json
import os
import signal
import socket
import threading

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from inferpulse import Event
from inferpulse.testing import CapturedEvents
from tests.support.waiting import wait_until

TOKEN = "test-admin-token"
CHAT = "/v1/chat/completions"


class NodeClient:
    def __init__(self, port):
        self.port = port
        self.url = self.admin_url = f"http://127.0.0.1:{port}"
        limits = httpx.Limits(max_connections=None)
        options = {"base_url": self.url, "timeout": 30, "trust_env": False, "verify": False}
        self.http = httpx.Client(limits=limits, **options)
        self.admin = httpx.Client(headers={"authorization": f"Bearer {TOKEN}"}, **options)
        self.resources = contextlib.ExitStack()

    def close(self):
        self.resources.close()
        self.http.close()
        self.admin.close()

    def openai(self, **options):
        import openai

        options = {"api_key": "serving-key", "max_retries": 0, "timeout": 60, **options}
        return self.resources.enter_context(openai.OpenAI(base_url=f"{self.url}/v1", **options))

    def anthropic(self):
        import anthropic

        options = {"api_key": "serving-key", "max_retries": 0, "timeout": 60}
        return self.resources.enter_context(anthropic.Anthropic(base_url=self.url, **options))

    def post(self, path=CHAT, request_headers=None, **body):
        return self.http.post(path, json=body, headers=request_headers)

    def stream(self, path=CHAT, **body):
        """Returns once the headers are in. The response stays open until it is closed."""
        request = self.http.stream("POST", path, json={"stream": True, **body})
        return self.resources.enter_context(request)

    def send_raw(self, client_id, path=CHAT, request_headers=None, connection=None, **body):
        """Sends a request and reads nothing; closing the socket is the client leaving."""
        content = json.dumps(body).encode()
        more = "".join(f"{name}: {value}\r\n" for name, value in (request_headers or {}).items())
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            f"X-Request-Id: {client_id}\r\n{more}Content-Length: {len(content)}\r\n\r\n"
        )
        connection = connection or self.connect()
        connection.sendall(head.encode() + content)
        return connection

    def connect(self):
        return self.resources.enter_context(socket.create_connection(("127.0.0.1", self.port), 30))

    def open_gate(self, name):
        self.http.post(f"/gates/{name}").raise_for_status()

    def health(self, path="/health"):
        response = self.http.get(path)
        return response.status_code, response.json()["status"], response.json()["reasons"]

    def state(self):
        return self.admin.get("/pulse/state").raise_for_status().json()

    def companion_pid(self):
        return wait_until(lambda: self.state()["companion"]["pid"], 60, "a companion")

    def replace_companion(self):
        """Kills it, and returns once another answers."""
        pid = self.companion_pid()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: self.companion_pid() != pid, 60, "another companion")

    def timeline(self, of):
        """By any id, or of a response; `None` if there is no such request yet."""
        any_id = of if isinstance(of, str) else of.headers["x-pulse-request-id"]
        response = self.admin.get(f"/pulse/requests/{any_id}")
        return None if response.status_code == 404 else response.raise_for_status().json()

    def reached(self, of, kind):
        return wait_until(
            lambda: (found := self.timeline(of)) and kind in kinds(found) and found, 60, kind
        )

    def ended(self, of):
        return wait_until(
            lambda: (found := self.timeline(of)) and found["outcome"] and found, 60, "an outcome"
        )

    def usage(self):
        """By tenant."""
        rows = self.admin.get("/pulse/usage").raise_for_status().json()["tenants"]
        return {row["tenant"]: row for row in rows}

    def metric(self, name, *, with_token=False, **labels):
        """The sum of the matching samples, or `None` if there are none."""
        scraper = self.admin if with_token else self.http
        values = [
            sample.value
            for family in text_string_to_metric_families(scraper.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def follow_events(self):
        """Everything on `/pulse/events`, from the start, read on a thread."""
        events, connected = CapturedEvents(), threading.Event()
        url, headers = f"{self.admin_url}/pulse/events?replay=true", self.admin.headers

        def read():
            with (
                contextlib.suppress(httpx.TransportError),
                httpx.stream("GET", url, headers=headers, timeout=None, trust_env=False) as stream,
            ):
                connected.set()
                for line in stream.iter_lines():
                    if line.startswith('data: {"v"'):
                        events._add(Event(**json.loads(line[6:])))

        threading.Thread(target=read, daemon=True).start()
        assert connected.wait(20)
        return events


def captured(dictionaries):
    events = CapturedEvents()
    for event in dictionaries:
        events._add(msgspec.convert(event, Event))
    return events


def kinds(timeline):
    return [event["kind"] for event in timeline["events"]]


def events_of(timeline, kind):
    return [event for event in timeline["events"] if event["kind"] == kind]


def data_of(timeline, kind):
    """The data of the timeline's only event of that kind."""
    (event,) = events_of(timeline, kind)
    return event["data"]


def lost(timeline, cause, **culprit):
    """The seconds of the timeline's delays with that cause, and those other values."""
    matching = (d for d in timeline["delays"] if {"cause": cause, **culprit}.items() <= d.items())
    return sum(delay["seconds"] for delay in matching)


def ending(timeline):
    return timeline["outcome"], timeline["reason"]


def in_order(expected, found):
    remaining = iter(found)
    return all(kind in remaining for kind in expected)
