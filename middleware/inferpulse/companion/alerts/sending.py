"""Delivers messages to the addresses of `alert_url`. Each is a secret, so no error quotes one."""

import base64
import ssl
import threading
import time
import urllib.request
from collections import deque
from http.client import HTTPException
from typing import NamedTuple
from urllib.error import HTTPError, URLError

import msgspec
from yarl import URL

from inferpulse.companion.events.exporter_health import ExporterHealth
from inferpulse.config.alerts import is_webhook, open_apprise

TIMEOUT_S = 10.0
FIRST_RETRY_S = 1.0
MAX_RETRY_S = 60.0
GIVE_UP_AFTER_S = 3600.0
MAX_WAITING = 100


class Failure(NamedTuple):
    why: str
    can_pass: bool = True


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        """It would be followed by a GET, which delivers nothing."""


def send(url: str, text: str) -> Failure | None:
    """One attempt. Blocks."""
    if not is_webhook(url):
        return None if open_apprise(url).notify(text) else Failure("Apprise could not send it")
    address, headers = URL(url), {"Content-Type": "application/json", "User-Agent": "inferpulse"}
    if address.user is not None:
        login = f"{address.user}:{address.password or ''}"
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    # Some chat tools refuse any other field.
    body = msgspec.json.encode({"text": text})
    request = urllib.request.Request(str(address.with_user(None)), body, headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_S).close()
    except HTTPError as error:
        error.close()
        return Failure(f"HTTP {error.code}", error.code >= 500 or error.code in (408, 429))
    except (OSError, HTTPException) as error:
        return Failure(_describe(error.reason if isinstance(error, URLError) else error))
    return None


def _describe(error: object) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {TIMEOUT_S:g} s"
    if isinstance(error, ssl.SSLError):
        return "TLS failed"
    return (getattr(error, "strerror", None) or "no valid answer").lower()


def name_of(place: int) -> str:
    """As an exporter, by its place in `alert_url`."""
    return f"alert_{place + 1}"


class Outbox:
    """One address's messages, in order. It has its own thread, so it holds up no other address."""

    def __init__(self, name: str, url: str, health: ExporterHealth) -> None:
        self._name, self._url, self._health = name, url, health
        self._waiting: deque[tuple[str, float]] = deque(maxlen=MAX_WAITING)
        self._changed = threading.Condition()
        self._is_closed = False
        # Started now, since a process that is exiting may not start one.
        self._thread = threading.Thread(target=self._run, name="inferpulse-alerts", daemon=True)
        self._thread.start()

    def put(self, text: str) -> None:
        with self._changed:
            self._waiting.append((text, time.monotonic() + GIVE_UP_AFTER_S))
            self._changed.notify()

    def close(self) -> None:
        """What waits is tried again at once."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not self._waiting:
                    return
                text, give_up_at = self._waiting.popleft()
            self._deliver(text, give_up_at)

    def _deliver(self, text: str, give_up_at: float) -> None:
        pause, is_last_chance = FIRST_RETRY_S, self._is_closed
        while True:
            try:
                failure = send(self._url, text)
            except Exception as error:
                failure = Failure(type(error).__name__, can_pass=False)
            if failure is None:
                return self._health.succeeded(self._name)
            self._health.failed(self._name, failure.why)
            if not failure.can_pass or time.monotonic() > give_up_at:
                return None
            with self._changed:
                if self._is_closed == is_last_chance:
                    self._changed.wait(pause)
                pause = min(2 * pause, MAX_RETRY_S)
                if self._is_closed != is_last_chance:
                    pause, is_last_chance = FIRST_RETRY_S, True
