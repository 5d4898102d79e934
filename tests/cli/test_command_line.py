"""What every command promises: quick help, one-line errors, and care with the token."""

import subprocess
import sys

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from inferpulse import Config
from inferpulse_app.client.address import parse_address
from inferpulse_app.client.token import TokenFinder
from inferpulse_app.local_settings import SETTINGS
from tests.cli.running import nothing_listening, run, run_in_process
from tests.support.client import TOKEN
from tests.support.servers import ThreadServer

NO_TOKEN = {"INFERPULSE_ADMIN_TOKEN": None}


@pytest.fixture(autouse=True)
def _private_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture
def stranger():
    """A server that is not inferpulse."""
    app, seen = FastAPI(), []

    @app.api_route("/{kind}/{rest:path}", methods=["GET", "POST", "DELETE"])
    def answer(kind: str, request: Request):
        seen.append(request.url.path)
        return {
            "page": HTMLResponse("<h1>hello</h1>"),
            "json": JSONResponse({"status": 7}),
            "moved": RedirectResponse("/elsewhere/state", 307),
            "keyed": JSONResponse({"error": "Unauthorized"}, 401),
            "later": JSONResponse({"v": 2, "instance": "a"}),
        }.get(kind, JSONResponse({"detail": "Not Found"}, 404))

    server = ThreadServer(app)
    server.seen = seen
    yield server
    server.close()


def test_help_loads_nothing_heavy():
    script = """
import sys
from inferpulse_app.cli import main
assert {"top", "tail", "explain", "drain", "resume", "report", "doctor", "proxy"} < {*main.commands}
for words in ([], *([name] for name in main.commands)):
    assert main([*words, "--help"], standalone_mode=False) == 0
print(*sorted({name.partition(".")[0] for name in sys.modules}), file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    loaded = set(done.stderr.split())
    assert done.returncode == 0, done.stderr
    assert "click" in loaded
    assert not loaded & {"inferpulse", "rich", "aiohttp", "asyncio", "msgspec", "pydantic"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["report", "--jsno"], "--jsno"),
        (["report", "--limit", "0"], "--limit"),
        (["drain", "--timeout", "soon"], "'soon' for --timeout: expected seconds"),
        (["top", "--interval", "1ms"], "the least is 0.1 s"),
        (["explain", " "], "id is empty"),
        (["usage", "--csv", "--json"], "not both"),
    ],
)
def test_bad_usage_is_one_line(arguments, cause):
    with nothing_listening() as address:
        where = [] if arguments[0] == "report" else ["--url", address]
        assert cause in run_in_process(*arguments, *where).failed(2)


@pytest.mark.parametrize("url", ["", "ftp://a", "a:port", "a:0", "[::1", "8000", "a b", "u:pw@a"])
def test_a_bad_address_is_refused(url):
    with pytest.raises(Exception, match="--url") as refusal:
        parse_address(url)
    assert refusal.value.code == 2


@pytest.mark.parametrize(
    ("typed", "url", "gets_generated_token"),
    [
        ("localhost:81", "http://localhost:81/pulse", True),
        (" HTTP://127.0.0.2:81/ ", "http://127.0.0.2:81/pulse", True),
        ("0.0.0.0:81", "http://127.0.0.1:81/pulse", True),
        ("[::1]:81/ops/#secret", "http://[::1]:81/ops", True),
        ("https://node.example", "https://node.example/pulse", False),
        ("192.0.2.1:81", "http://192.0.2.1:81/pulse", False),
        ("127.0.0.1.example:81", "http://127.0.0.1.example:81/pulse", False),
        ("localhost.example:81", "http://localhost.example:81/pulse", False),
    ],
)
def test_the_generated_token_is_for_loopback_only(
    typed, url, gets_generated_token, tmp_path, monkeypatch
):
    monkeypatch.setenv("INFERPULSE_STATE_DIR", str(tmp_path))
    (tmp_path / "admin-token").write_text("generated\n")
    address = parse_address(typed)
    assert address.url == url
    assert (TokenFinder(None).for_node(address) is not None) == gets_generated_token


def test_the_generated_token_is_found_and_proxy_variables_are_ignored(serve, stranger):
    server = serve(admin_token=None)
    proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), stranger.url)
    result = run("resume", "--url", server.url, no_proxy="", NO_PROXY="", **NO_TOKEN, **proxies)
    assert result == (0, "Resumed. The node is accepting.\n", "")
    assert stranger.seen == []


def test_a_token_in_a_folder_that_anyone_can_write_is_not_used(serve, tmp_path):
    server, folder = serve(), tmp_path / "state-home" / "inferpulse"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "admin-token").write_text(TOKEN)
    assert run_in_process("resume", "--url", server.url, **NO_TOKEN).code == 0
    folder.chmod(0o777)
    assert "needs its admin token" in run_in_process(
        "resume", "--url", server.url, **NO_TOKEN
    ).failed(4)


def test_a_missing_token_is_named_and_never_created(serve, tmp_path):
    folder = tmp_path / "absent"
    result = run_in_process("resume", "--url", serve().url, INFERPULSE_STATE_DIR=folder, **NO_TOKEN)
    assert f"none can be read in {folder}" in result.failed(4)
    assert not folder.exists()


def test_a_token_file_wins_and_a_wrong_token_names_its_source(serve, tmp_path):
    resume, file = ["resume", "--url", serve().url], tmp_path / "token"
    wrong = {"INFERPULSE_ADMIN_TOKEN": "not-this-one", "INFERPULSE_MAX_QUEUE": "lots"}
    error = run_in_process(*resume, **wrong).failed(4)
    assert "refused the admin token from INFERPULSE_ADMIN_TOKEN" in error
    assert "not-this-one" not in error
    assert "No such file" in run_in_process(*resume, "--token-file", file).failed(4)
    file.write_text(f"\ufeff{TOKEN}\r\n")
    assert run_in_process(*resume, "--token-file", file, **wrong).code == 0
    file.write_text("two\nlines")
    assert "only the token" in run_in_process(*resume, "--token-file", file).failed(4)


def test_a_moved_pulse_path(serve):
    address = f"127.0.0.1:{serve(pulse_path='/ops/x').port}"
    assert "A path in --url names pulse_path" in run_in_process("resume", "--url", address).failed(
        3
    )
    assert run_in_process("resume", "--url", f"{address}/ops/x/").code == 0
    assert run_in_process("resume", "--url", address, INFERPULSE_PULSE_PATH="/ops/x").code == 0


def test_a_server_that_is_not_inferpulse(stranger):
    signs = {"page": "not JSON", "json": "as inferpulse", "moved": "redirect", "keyed": "HTTP 401"}
    for name in ("tail", "explain", "drain", "resume"):
        for kind, sign in {**signs, "other": "HTTP 404"}.items():
            assert sign in run_in_process(name, "--url", f"{stranger.url}/{kind}").failed(3)
    assert "speaks format 2" in run_in_process("tail", "--url", f"{stranger.url}/later").failed(3)
    (node,) = run_in_process("top", "--url", f"{stranger.url}/moved", "--json").json["nodes"]
    assert (node["status"], "redirect" in node["error"]) == ("unknown", True)
    assert not any(path.startswith("/elsewhere") for path in stranger.seen)


def test_a_node_that_is_down():
    with nothing_listening() as address:
        for name in ("tail", "explain", "drain", "resume"):
            assert "connection refused" in run_in_process(name, "--url", address).failed(3)


def test_the_commands_have_the_servers_defaults_for_the_settings_that_they_read():
    for name, (_, default) in SETTINGS.items():
        assert Config.model_fields[name].default == default


def test_a_command_on_files_loads_neither_the_server_nor_a_client(tmp_path):
    script = """
import sys
from inferpulse_app.cli import main
assert main(["usage", "--file", sys.argv[1]], standalone_mode=False) == 0
print(*sys.modules, file=sys.stderr)
"""
    (tmp_path / "history").mkdir()
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (done.returncode, "sqlite3" in (loaded := set(done.stderr.split()))) == (0, True)
    assert not loaded & {"inferpulse.server", "aiohttp", "pydantic", "numpy", "starlette"}
