import contextlib
import json
import socket
from pathlib import Path

import huggingface_hub
import pytest

from tests.deployment.images import STATE, Container
from tests.deployment.programs import compose_config, render
from tests.proxy.stand_in import CHUNKED, SSE, StandIn, as_chunk, read_head
from tests.support import frames, sglang_server
from tests.support.client import TOKEN
from tests.support.engine_server import MODEL, Controls
from tests.support.servers import ROOT
from tests.support.vllm_server import SCRIPTED
from tests.support.waiting import wait_until

pytestmark = pytest.mark.system("buildah", "debootstrap")

LOOPBACK = ("--host", "127.0.0.1", "--port", "{port}")
VLLM_MOUNTS = (STATE, "/tmp", "/home/vllm")
NO_REPORTING = {"VLLM_NO_USAGE_STATS": 1, "HF_HUB_OFFLINE": 1, "DO_NOT_TRACK": 1}
OPENSHIFT_USER = 1000540000


@pytest.fixture
def upstream():
    with contextlib.closing(StandIn()) as stand_in:
        yield stand_in


def open_stream(proxy, upstream):
    client = proxy.send_raw("open", stream=True)
    call = upstream.take_whole()
    call.start(200, SSE, CHUNKED)
    call.send(as_chunk(frames.TOKEN))
    return read_head(client), call


def test_the_proxy_serves_without_root_and_finishes_a_stream_after_sigterm(
    proxy_image, upstream, tmp_path
):
    files = proxy_image.files_of(2000)
    arguments = ["--upstream", upstream.url, "--port", "{port}"]
    env = {"METRICS_TOKEN_FILE": f"{STATE}/scrape-token"}
    with Container(proxy_image, tmp_path, arguments, env=env) as proxy:
        proxy.wait_until_ready()
        token = (proxy.state_dir / "scrape-token").read_text().strip()
        assert proxy.processes()[-1].environ()["INFERPULSE_METRICS_TOKEN"] == token != ""
        assert {tuple(process.uids()) for process in proxy.processes()} == {(2000, 2000, 2000)}
        # Still loopback, but a server that is bound to 127.0.0.1 would refuse it.
        socket.create_connection(("127.0.0.2", proxy.port), 5).close()
        check = proxy.check_health()
        assert (check.returncode, json.loads(check.stdout)["status"]) == (0, "accepting")
        top = proxy.execute("inferpulse", "top", "--json", "--url", proxy.url)
        assert top.returncode == 0, top.stderr

        response, call = open_stream(proxy, upstream)
        proxy.terminate()
        proxy.wait_for_status("draining")
        check = proxy.check_health()
        assert (check.returncode, json.loads(check.stdout)["status"]) == (1, "draining")
        call.send(as_chunk(frames.STOP + frames.DONE) + as_chunk(""))
        assert response.read().decode() == frames.TOKEN + frames.STOP + frames.DONE
        assert proxy.process.wait(60) == 0, proxy.log
        check = proxy.check_health()
        assert (check.returncode, "does not answer" in check.stdout) == (1, True)
    request_id = response.headers["x-pulse-request-id"]
    saved = proxy.execute("inferpulse", "explain", request_id, "--file", STATE)
    assert f"{request_id}  completed" in saved.stdout, saved.stderr
    assert proxy_image.files_of(2000) == files


@pytest.mark.system("helm")
def test_the_charts_proxy_leaves_an_incident_on_the_volume_as_any_user(
    proxy_image, upstream, tmp_path
):
    values = {
        "mode": "proxy",
        "persistence": {"enabled": True},
        "host": "127.0.0.1",
        "image": {"repository": "inferpulse-proxy"},
        "proxy": {"upstream": {"image": "server"}, "upstreamPort": upstream.port},
        "settings": {"stall_timeout": "200ms"},
    }
    (spec,) = render(values)["Deployment"]["spec"]["template"]["spec"]["containers"]
    with Container(
        proxy_image,
        tmp_path,
        [word.replace("--port=8000", "--port={port}") for word in spec["args"]],
        env={variable["name"]: variable.get("value", TOKEN) for variable in spec["env"]},
        user=f"{OPENSHIFT_USER}:0",
        mounts=[mount["mountPath"] for mount in spec["volumeMounts"]],
    ) as proxy:
        proxy.wait_until_ready()
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert proxy.http.get(spec[probe]["httpGet"]["path"]).status_code == 200
        assert proxy.check_health().returncode == 0
        held = open_stream(proxy, upstream)
        (incident,) = wait_until(lambda: list(proxy.state_dir.glob("incidents/*.json")))
        assert incident.stat().st_uid == OPENSHIFT_USER
        assert proxy.state()["in_flight"] == 1
        del held

        upstream.go_down()
        proxy.wait_for_status("unavailable")
        assert proxy.http.get(spec["readinessProbe"]["httpGet"]["path"]).status_code == 503
        assert proxy.http.get(spec["livenessProbe"]["httpGet"]["path"]).status_code == 200
    report = proxy.execute("inferpulse", "report")
    assert "streams_stalled" in report.stdout, report.stderr
    assert not proxy_image.files_of(OPENSHIFT_USER)


def test_a_new_volume_takes_a_mode_that_group_0_can_write_to(proxy_image):
    assert list(proxy_image.config["Volumes"]) == [STATE]
    found = Path(f"{proxy_image.root}{STATE}").stat()
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (2000, 0, 0o770)


def test_the_build_takes_only_what_it_needs_from_the_checkout(proxy_image):
    copied = {path.name for path in (proxy_image.root / "usr/src/inferpulse").iterdir()}
    assert copied == {
        "LICENSE",
        "README.md",
        "app",
        "constraints.txt",
        "docker",
        "middleware",
        "pyproject.toml",
    }


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ([], {}, "Missing option '--upstream'"),
        (["--help"], {"TMPDIR": "/usr"}, "/usr is not writable"),
        (["--bad"], {"INFERPULSE_STATE_DIR": "/usr"}, "user 2000 cannot write to /usr"),
    ],
)
def test_a_bad_start_names_its_cause(proxy_image, tmp_path, arguments, env, message):
    with Container(proxy_image, tmp_path, arguments, env=env) as proxy:
        assert proxy.process.wait(60) != 0
        assert message in proxy.log


@pytest.mark.parametrize(
    ("flags", "variables", "address"),
    [
        (["--grpc-port=5"], {}, "http 127.0.0.1 8000"),
        (["--grpc"], {}, "http 127.0.0.1 9000"),
        ([], {"SGLANG_RUST_SERVER": "true"}, "http 127.0.0.1 9000"),
    ],
)
def test_the_health_check_asks_the_admin_port_of_an_engine_that_runs_alone(
    proxy_image, tmp_path, flags, variables, address
):
    """The entry point is that of every image, and the proxy stops at these arguments."""
    arguments = [*flags, "--host=127.0.0.1", "--port=8000", "--bad"]
    env = {"INFERPULSE_ADMIN_PORT": 9000, **variables}
    with Container(proxy_image, tmp_path, arguments, env=env) as container:
        container.process.wait(60)
    assert (tmp_path / "tmp/inferpulse-address").read_text().strip() == address


def test_the_vllm_image_changes_no_package_but_opentelemetry(vllm_image):
    (packages,) = vllm_image.root.glob("usr/local/lib/python*/dist-packages")
    installed = {path.name for path in packages.glob("*.dist-info") if not path.is_symlink()}
    assert "opentelemetry_sdk-1.45.1.dist-info" not in installed
    others = {name.partition("-")[0] for name in installed if not name.startswith("opentelemetry")}
    assert others == {"inferpulse", "dumb_init"}


def test_the_vllm_image_stops_when_there_is_no_gpu(vllm_image, tmp_path):
    env = {**NO_REPORTING, "CUDA_VISIBLE_DEVICES": ""}
    with Container(vllm_image, tmp_path, [MODEL, *LOOPBACK], env=env, mounts=VLLM_MOUNTS) as server:
        assert server.process.wait(240) != 0
        assert "INFERPULSE_CPU_FALLBACK is off" in server.log


@pytest.mark.system("docker-compose")
@pytest.mark.parametrize("front_end", [None, "rust"])
def test_the_vllm_image_records_a_stall_and_finishes_a_stream_after_sigterm(
    vllm_image, tmp_path, front_end
):
    """With the variables of Compose's cpu profile, and a user that the image does not know."""
    no_weights = ["*config.json", "tokenizer.json"]
    huggingface_hub.snapshot_download(
        MODEL, allow_patterns=no_weights, local_dir=tmp_path / "model"
    )
    variables = compose_config("cpu")["services"]["cpu"]["environment"]
    env = {
        **{name: value for name, value in variables.items() if value},
        **NO_REPORTING,
        "INFERPULSE_ENDPOINT": "",
        "INFERPULSE_ADMIN_TOKEN": TOKEN,
        "INFERPULSE_STALL_TIMEOUT": 1,
        "PYTHONPATH": "/checkout",
        "SCRIPTED_WORKER_DIR": "/tmp/worker",
        "VLLM_USE_RUST_FRONTEND": int(front_end == "rust"),
    }
    (tmp_path / "tmp").mkdir()
    worker = Controls(tmp_path / "tmp/worker")
    for name in ("steps", "empty_steps", "sessions"):  # the container's user appends to them
        (worker.folder / name).touch()
        (worker.folder / name).chmod(0o666)
    with Container(
        vllm_image,
        tmp_path,
        ["/model", "--served-model-name", MODEL, *SCRIPTED, *LOOPBACK],
        env=env,
        user=f"{OPENSHIFT_USER}:0",
        mounts=(*VLLM_MOUNTS, Path(variables["METRICS_TOKEN_FILE"]).parent),
        ro=[f"{ROOT}/tests:/checkout/tests:ro", f"{tmp_path}/model:/model:ro"],
    ) as server:
        server.wait_until_ready()
        assert server.check_health().returncode == 0
        engine = server.state()["engine"]
        assert (engine["hooks"], engine["front_end"]) == ("scheduler", front_end)
        assert {process.uids().real for process in server.processes()} == {OPENSHIFT_USER}

        with worker.frozen(after_steps=3):
            stream = server.stream("/v1/completions", model=MODEL, prompt="Hi", max_tokens=20)
            wait_until(lambda: list(server.state_dir.glob("incidents/*.json")), 60)
            server.terminate()
            wait_until(lambda: "draining" in server.health()[2])
            # Had the signal reached the engine too, it would take no new work during the notice.
            late = server.stream("/v1/completions", model=MODEL, prompt="Hi", max_tokens=2)
        for response in (stream, late):
            text = response.read().decode()
            assert '"finish_reason":"length"' in text
            assert text.endswith(frames.DONE)
        assert server.process.wait(60) == 0, server.log[-6000:]
    assert not vllm_image.files_of(OPENSHIFT_USER)


@pytest.mark.system("helm")
def test_the_charts_sglang_pod_is_hooked_and_finishes_a_stream_after_sigterm(
    sglang_image, tmp_path
):
    no_weights = ["*config.json", "tokenizer.json"]
    huggingface_hub.snapshot_download(
        MODEL, allow_patterns=no_weights, local_dir=tmp_path / "model"
    )
    values = {
        "mode": "sglang",
        "persistence": {"enabled": True},
        "host": "127.0.0.1",
        "image": {"repository": "inferpulse-sglang"},
        "sglang": {"model": "/model", "args": sglang_server.SCRIPTED, "gpus": 0},
        "drain": {"noticeSeconds": 0},
    }
    (spec,) = render(values)["Deployment"]["spec"]["template"]["spec"]["containers"]
    env = {
        **{variable["name"]: variable.get("value", TOKEN) for variable in spec["env"]},
        **NO_REPORTING,
        **sglang_server.SCRIPTED_ENV,
        "PYTHONPATH": "/checkout",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": "file:///tmp/rendezvous",
    }
    with Container(
        sglang_image,
        tmp_path,
        [word.replace("--port=8000", "--port={port}") for word in spec["args"]],
        env=env,
        user=f"{OPENSHIFT_USER}:0",
        mounts=[mount["mountPath"] for mount in spec["volumeMounts"]],
        ro=[f"{ROOT}/tests:/checkout/tests:ro", f"{tmp_path}/model:/model:ro"],
    ) as server:
        server.wait_until_ready()
        assert server.check_health().returncode == 0
        engine = server.state()["engine"]
        assert (engine["name"], engine["hooks"]) == ("sglang", "scheduler")
        stream = server.stream("/v1/completions", model="/model", prompt="Hi", max_tokens=300)
        server.terminate()
        assert '"finish_reason":"length"' in stream.read().decode()
        assert server.process.wait(60) == 0, server.log[-6000:]
