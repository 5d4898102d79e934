"""A real engine in a process of its own. A start is slow, so tests share them."""

import concurrent.futures
import contextlib
import json
import secrets
from typing import NamedTuple

import httpx
import psutil

from inferpulse.companion.store.incident_files import read_incident
from tests.history.saved import SavedHistory
from tests.support.servers import ProcessServer
from tests.support.waiting import free_port, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Count to ten."}]


class TrueStep(NamedTuple):
    start: float
    end: float
    pause_s: float
    # By the engine's id for the sequence, as `step_times` takes them.
    rows: dict


class Controls:
    """Steers the scripted device."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        (folder / "steps").touch()
        (folder / "empty_steps").touch()

    @property
    def steps(self):
        return (self.folder / "steps").stat().st_size

    def true_steps(self):
        """With SCRIPTED_TIMING."""
        files = (path.read_text() for path in self.folder.glob("truth-*"))
        return sorted(
            TrueStep(*json.loads(line)) for text in files for line in text.split("\n")[:-1]
        )

    def wait_for_empty_steps(self, count):
        """vLLM rests for a millisecond after each, so they take at least that long."""
        tally = self.folder / "empty_steps"
        wanted = tally.stat().st_size + count
        wait_until(lambda: tally.stat().st_size >= wanted, 60, f"{count} empty steps")

    def freeze(self, after_steps=0):
        self.write("last_step", self.steps + after_steps)

    def thaw(self):
        (self.folder / "last_step").unlink(missing_ok=True)

    @contextlib.contextmanager
    def frozen(self, after_steps=0):
        self.freeze(after_steps)
        try:
            yield
        finally:
            self.thaw()

    @contextlib.contextmanager
    def told(self, name, value=1):
        self.write(name, value)
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def write(self, name, value):
        (self.folder / "staged").write_text(str(value))
        (self.folder / "staged").rename(self.folder / name)


class EngineServer(ProcessServer):
    def __init__(self, command, folder, *, env=None, **settings):
        self.worker = Controls(folder / "worker")
        # The tests hold on the CPU, also on a machine that has a GPU.
        env = {
            "SCRIPTED_WORKER_DIR": str(self.worker.folder),
            "CUDA_VISIBLE_DEVICES": "",
            **(env or {}),
        }
        super().__init__([*command, "--port", "{port}"], folder, env=env, **settings)

    def chat(self, client_id=None, **options):
        headers = {"x-request-id": client_id} if client_id else None
        options = {"model": MODEL, "messages": HELLO, "extra_headers": headers, **options}
        return self.openai().chat.completions.create(**options)

    def claude(self, **options):
        return self.anthropic().messages.create(model=MODEL, messages=HELLO, **options)

    @contextlib.contextmanager
    def draining(self):
        """Gives the future of a drain that is waited for, and resumes afterwards."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            drained = pool.submit(self.admin.post, "/pulse/drain?wait=true")
            try:
                wait_until(lambda: self.health()[1] == "draining")
                yield drained
            finally:
                self.admin.delete("/pulse/drain")

    def call_options(self, name):
        """What makes the engine's own id for a request contain its name."""
        return {}

    def processes(self, named=""):
        """Those that the server has started."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in children if named in " ".join(child.cmdline())]

    def wait_until_gone(self, processes):
        def is_gone(process):
            try:
                return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until(lambda: all(map(is_gone, processes)), 30, f"the end of {processes}")

    @property
    def history(self):
        return SavedHistory(self.state_dir)

    def incidents(self):
        """All that the next start would list."""
        written = map(read_incident, self.state_dir.glob("incidents/*.json"))
        return [*written, *self.history.unclean_stops()]

    def incident(self):
        (only,) = self.incidents()
        return only

    def assert_clean(self):
        assert self.state()["events"]["internal_errors"] == {}
        assert not self.events.of("invariant_protocol_violation")

    def start(self):
        self.wait_until_ready()
        self.events = self.follow_events()
        return self


class Alone:
    """For an `EngineServer` with no middleware. Our routes are on another port, and no response
    has our id, so each request is given one of its caller's."""

    def __init__(self, command, folder, **settings):
        port = settings.pop("admin_port", None) or free_port()
        command = [*command, "--host", "127.0.0.1"]
        super().__init__(command, folder, engine_hooks=1, admin_port=port, **settings)
        self.admin_url = self.admin.base_url = f"http://127.0.0.1:{port}"
        self.http.event_hooks = {"request": [_name_request]}

    def wait_until_ready(self, timeout=240):
        super().wait_until_ready(timeout)
        return self.wait_until_watched()

    def wait_until_watched(self):
        def is_ready():
            assert self.process.poll() is None, self.log[-6000:]
            with contextlib.suppress(httpx.TransportError):
                return self.health()[0] == 200

        wait_until(is_ready, 240, "a healthy admin port")
        return self

    def openai(self, **options):
        return super().openai(
            http_client=httpx.Client(event_hooks=self.http.event_hooks), **options
        )

    def health(self, path="/health"):
        response = self.admin.get(path)
        return response.status_code, response.json()["status"], response.json()["reasons"]

    def timeline(self, of):
        return super().timeline(of if isinstance(of, str) else of.request.headers["x-request-id"])


def _name_request(request):
    request.headers.setdefault("x-request-id", secrets.token_hex(8))
