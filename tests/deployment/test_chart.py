import base64
import json
import re

import kubernetes_validate
import pytest
import yaml

import inferpulse
from inferpulse.config.tenants_file import parse_tenants_file
from inferpulse.schema.tenants import Tenant
from tests.deployment.programs import CHART, DASHBOARD, alert_rules, attempt, render, run

pytestmark = pytest.mark.system("helm")

UNDECIDED = {"image": {"repository": "inferpulse-vllm"}, "vllm": {"model": "my/model"}}
GPU = {**UNDECIDED, "persistence": {"enabled": False}}
CPU = {**GPU, "vllm": {"model": "my/model", "gpus": 0}, "persistence": {"enabled": True}}
SGLANG = {
    "mode": "sglang",
    "settings": {"history": "off"},
    "image": {"repository": "inferpulse-sglang"},
    "sglang": {"model": "my/model", "args": ["--tp-size", 2], "gpus": 2},
}
PROXY = {
    "mode": "proxy",
    "persistence": {"enabled": False},
    "image": {"repository": "inferpulse-proxy"},
    "proxy": {"upstream": {"image": "server:1", "args": ["--port", "8080"]}},
}
EVERYTHING = {
    "image": {"repository": "inferpulse-vllm", "tag": "7"},
    "imagePullSecrets": [{"name": "pull"}],
    "vllm": {
        "model": "/models/large",
        "args": ["--tensor-parallel-size", 4, "--max-model-len", 1048576],
        "gpus": 4,
        "cacheClaim": "models",
    },
    "host": "::",
    "service": {"type": "LoadBalancer", "port": 9000, "annotations": {"a": "b"}},
    "settings": {
        "max_concurrent": 64,
        "max_kv_usage": 0.95,
        "journal_max_bytes": 268435456,
        "load_header": True,
        "restart_on": ["engine_stalled", "device_lost"],
    },
    "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "token"}}}],
    "envFrom": [{"configMapRef": {"name": "more"}}],
    "adminToken": {"existingSecret": "mine", "key": "token"},
    "stateClaim": "incidents",
    "drain": {"noticeSeconds": 15, "timeoutSeconds": 600, "flushSeconds": 20},
    "rollout": {"maxSurge": 0, "maxUnavailable": "25%"},
    "autoscaling": {"enabled": True, "queuedPerPod": 0.5},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "alerts": {"enabled": True, "labels": {"release": "monitoring"}},
    "dashboard": {"enabled": True},
    "resources": {"requests": {"cpu": 8}, "limits": {"memory": "64Gi"}},
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "weights"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    "podSecurityContext": {"fsGroup": None},
    "securityContext": {"runAsUser": None, "runAsGroup": None},
    "podLabels": {"team": "serving"},
    "podAnnotations": {"a": "b"},
    "serviceAccountName": "serving",
    "runtimeClassName": "nvidia",
    "priorityClassName": "high",
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
}
VALUE_SETS = {"gpu": GPU, "cpu": CPU, "sglang": SGLANG, "proxy": PROXY, "everything": EVERYTHING}
each_value_set = pytest.mark.parametrize("values", VALUE_SETS.values(), ids=VALUE_SETS)
STATE_DIR = "/var/lib/inferpulse"
OPERATOR_KINDS = {"ServiceMonitor", "PrometheusRule"}


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def container_of(objects):
    (container,) = pod_of(objects)["containers"]
    return container


@pytest.fixture
def config_of(monkeypatch):
    """The settings as inferpulse would read them in the pod."""

    def read(objects):
        for variable in container_of(objects)["env"]:
            monkeypatch.setenv(variable["name"], variable.get("value", "from-a-secret"))
        return inferpulse.Config()

    return read


@each_value_set
def test_the_chart_lints_and_fits_the_oldest_and_newest_kubernetes(values):
    run("helm", "lint", "--strict", CHART, "--values=-", input=json.dumps(values))
    for kind, found in render(values).items():
        for version in ("1.29", "1.37") if kind not in OPERATOR_KINDS else ():
            kubernetes_validate.validate(found, version, strict=True)


@each_value_set
def test_the_grace_period_outlasts_the_drain(values, config_of):
    objects = render(values)
    assert pod_of(objects)["terminationGracePeriodSeconds"] == config_of(objects).exit_budget + 10


@each_value_set
def test_selectors_ports_and_volumes_agree(values):
    objects = render(values)
    labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"].items()
    for kind in ("Service", "Headless"):
        assert objects[kind]["spec"]["selector"].items() <= labels
    for kind in ("Deployment", "PodDisruptionBudget"):
        assert objects[kind]["spec"]["selector"]["matchLabels"].items() <= labels
    container, pod = container_of(objects), pod_of(objects)
    (port,) = container["ports"]
    assert f"--port={port['containerPort']}" in container["args"]
    assert objects["Service"]["spec"]["ports"][0]["targetPort"] == port["name"]
    assert {m["name"] for m in container["volumeMounts"]} == {v["name"] for v in pod["volumes"]}
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert "/tmp" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert pod["enableServiceLinks"] is False


@pytest.mark.parametrize(("values", "gpus"), [(GPU, 1), (EVERYTHING, 4), (SGLANG, 2), (CPU, None)])
def test_only_a_pod_that_asks_for_no_gpu_may_use_the_cpu(values, gpus, config_of):
    objects = render(values)
    assert container_of(objects)["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus
    assert config_of(objects).cpu_fallback == (gpus is None)


@pytest.mark.parametrize(
    ("front_end", "value"), [("", None), ("python", "0"), ("rust", "1"), ("auto", "auto")]
)
def test_the_front_end_is_vllms_choice_unless_one_is_named(front_end, value):
    objects = render({**GPU, "vllm": {**GPU["vllm"], "frontEnd": front_end}})
    variables = {one["name"]: one.get("value") for one in container_of(objects)["env"]}
    assert variables.get("VLLM_USE_RUST_FRONTEND") == value


def test_values_reach_the_pod_as_they_were_written(config_of):
    objects = render(EVERYTHING)
    config, container, pod = config_of(objects), container_of(objects), pod_of(objects)
    assert (config.max_concurrent, config.max_kv_usage, config.load_header) == (64, 0.95, True)
    assert config.journal_max_bytes == 268435456
    assert set(config.restart_on) == {"engine_stalled", "device_lost"}
    flags = ["--tensor-parallel-size", "4", "--max-model-len", "1048576"]
    assert container["args"] == ["/models/large", *flags, "--host=::", "--port=9000"]
    assert container["resources"]["limits"]["memory"] == "64Gi"
    assert "runAsUser" not in container["securityContext"]
    for name in ("nodeSelector", "tolerations", "runtimeClassName", "imagePullSecrets"):
        assert pod[name] == EVERYTHING[name]


@pytest.mark.parametrize("as_text", [False, True])
def test_tenants_are_mounted_so_that_changing_them_restarts_no_pod(config_of, as_text):
    def with_priority(priority):
        tenants = {"no": {"priority": priority, "weight": 1000000}, "*": {}}
        return render({**GPU, "settings": {"tenants": json.dumps(tenants) if as_text else tenants}})

    made, changed = with_priority("high"), with_priority("low")
    assert made["Deployment"] == changed["Deployment"]
    path, mounts = config_of(made).tenants_file, container_of(made)["volumeMounts"]
    (mount,) = (one for one in mounts if one["mountPath"] == str(path.parent))
    (volume,) = (one for one in pod_of(made)["volumes"] if one["name"] == mount["name"])
    assert volume["configMap"]["name"] == made["ConfigMap"]["metadata"]["name"]
    kubernetes_validate.validate(made["ConfigMap"], "1.29", strict=True)
    tenants = parse_tenants_file(made["ConfigMap"]["data"][path.name].encode(), path)
    assert tenants == {"no": Tenant("high", 1e6), "*": Tenant()}


def test_replicas_share_a_tenant_secret_and_the_monitor_bears_the_metrics_token():
    def references(objects):
        variables = (one for one in container_of(objects)["env"] if "valueFrom" in one)
        return {one["name"]: one["valueFrom"]["secretKeyRef"] for one in variables}

    settings = {"tenant_from": "api_key", "tenants": {"chat": {"priority": "high"}}}
    values = {**GPU, "serviceMonitor": {"enabled": True}, "settings": settings}
    made = render(values)
    assert len({made["Secret"]["data"][one["key"]] for one in references(made).values()}) == 3
    own = {name: {"existingSecret": "mine"} for name in ("adminToken", "tenantSecret")}
    without_token = render({**values, **own})
    assert "authorization" not in without_token["ServiceMonitor"]["spec"]["endpoints"][0]
    given = render({**values, **own, "metricsToken": {"existingSecret": "scrape", "key": "t"}})
    assert references(given)["INFERPULSE_TENANT_SECRET"] == {"name": "mine", "key": "tenant-secret"}
    for objects in (made, given):
        (endpoint,) = objects["ServiceMonitor"]["spec"]["endpoints"]
        token = references(objects)["INFERPULSE_METRICS_TOKEN"]
        assert endpoint["authorization"]["credentials"] == token


def test_the_token_comes_from_a_secret_of_the_chart_or_of_the_user():
    def reference(objects):
        return container_of(objects)["env"][0]["valueFrom"]["secretKeyRef"]

    first, second, given = render(GPU), render(GPU), render(EVERYTHING)
    assert reference(first)["name"] == first["Secret"]["metadata"]["name"]
    assert len(base64.b64decode(first["Secret"]["data"][reference(first)["key"]])) >= 32
    assert first["Secret"]["data"] != second["Secret"]["data"]
    assert (reference(given), "Secret" in given) == ({"name": "mine", "key": "token"}, False)


def test_the_upstream_is_a_sidecar_which_kubernetes_stops_after_the_proxy():
    objects = render(PROXY)
    sidecar = {"name": "upstream", "restartPolicy": "Always", **PROXY["proxy"]["upstream"]}
    assert pod_of(objects)["initContainers"] == [sidecar]
    assert "--upstream=http://127.0.0.1:8080" in container_of(objects)["args"]
    assert "requires kubeVersion" in refusal(PROXY, "--kube-version=1.28.0")


def state_volume_of(objects):
    (mount,) = (m for m in container_of(objects)["volumeMounts"] if m["mountPath"] == STATE_DIR)
    return next(volume for volume in pod_of(objects)["volumes"] if volume["name"] == mount["name"])


def test_history_outlives_the_container_and_with_a_claim_the_pod():
    shared = {"enabled": True, "accessMode": "ReadWriteMany", "storageClass": "nfs", "size": "5Gi"}
    large = {"replicas": 3, "persistence": shared, "settings": {"history_max_bytes": "4.5GiB"}}
    # An upgrade with --reuse-values may have no `persistence`.
    plain, existing = render(GPU), render({**EVERYTHING, "persistence": None})
    alone, several = render(CPU), render({**GPU, **large})
    assert state_volume_of(plain)["emptyDir"] == {}
    assert state_volume_of(existing)["persistentVolumeClaim"] == {"claimName": "incidents"}
    assert "PersistentVolumeClaim" not in {*plain, *existing}
    for objects in (alone, several):
        claim = objects["PersistentVolumeClaim"]["metadata"]
        assert state_volume_of(objects)["persistentVolumeClaim"] == {"claimName": claim["name"]}
        assert claim["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert several["PersistentVolumeClaim"]["spec"] == {
        "accessModes": ["ReadWriteMany"],
        "storageClassName": "nfs",
        "resources": {"requests": {"storage": "5Gi"}},
    }
    rollouts = [o["Deployment"]["spec"]["strategy"]["rollingUpdate"] for o in (alone, several)]
    assert [(one["maxSurge"], one["maxUnavailable"]) for one in rollouts] == [(0, 1), (1, 0)]


def test_a_headless_service_lists_every_pod_and_is_not_scraped():
    objects = render(EVERYTHING, release="inferpulse-" + "x" * 42)
    service, (port,) = objects["Headless"], objects["Headless"]["spec"]["ports"]
    assert service["spec"]["publishNotReadyAddresses"] is True
    assert service["metadata"]["name"] == f"{objects['Service']['metadata']['name']}-nodes"
    # A client connects to the pod itself, so no port is translated.
    assert port["port"] == container_of(objects)["ports"][0]["containerPort"]
    assert port["name"] != objects["ServiceMonitor"]["spec"]["endpoints"][0]["port"]
    longest = render(GPU, release="x" * 53)
    names = {longest[kind]["metadata"]["name"] for kind in ("Service", "Headless")}
    assert (len(names), max(map(len, names))) == (2, 63)


def test_the_autoscaler_owns_the_number_of_replicas():
    assert render(GPU)["Deployment"]["spec"]["replicas"] == 1
    objects = render(EVERYTHING)
    assert "replicas" not in objects["Deployment"]["spec"]
    target = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == objects["Deployment"]["metadata"]["name"]


@pytest.mark.parametrize(
    ("settings", "has_load"),
    [
        ({}, False),
        ({"first_token_target": "1s"}, True),
        ({"tenants": {"chat": {"token_time_target": 0.05}}}, True),
        ({"first_token_target": "1s", "history": False}, False),
    ],
)
def test_it_scales_on_the_load_where_a_pod_can_know_that(settings, has_load):
    objects = render({**GPU, "autoscaling": {"enabled": True}, "settings": settings})
    metrics = (one["pods"] for one in objects["HorizontalPodAutoscaler"]["spec"]["metrics"])
    found = {one["metric"]["name"]: one["target"]["averageValue"] for one in metrics}
    load = {"inferpulse_capacity_load_ratio": "0.8"} if has_load else {}
    assert found == {**load, "inferpulse_requests_waiting": "4"}


@pytest.mark.system("promtool")
def test_monitoring_covers_this_release_alone(tmp_path):
    assert not OPERATOR_KINDS & set(render(GPU))
    objects = render(EVERYTHING, "--namespace=serving")
    service, monitor = objects["Service"], objects["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert objects["ConfigMap"]["data"]["inferpulse.json"] == DASHBOARD.read_text()

    rules = objects["PrometheusRule"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    (group,) = rules["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(alert_rules())
    for rule in group["rules"]:
        selectors = re.findall(r"\{(.*?)\}", rule["expr"])
        ours = f'job="{service["metadata"]["name"]}", namespace="serving"'
        assert selectors
        assert all(selector.startswith(ours) for selector in selectors)


def test_the_default_tag_is_this_release():
    assert container_of(render(GPU))["image"] == f"inferpulse-vllm:{inferpulse.__version__}"


def refusal(values, *flags):
    result = attempt("helm", "template", CHART, "--values=-", *flags, input=json.dumps(values))
    assert result.returncode != 0
    return result.stderr


@pytest.mark.parametrize(
    ("values", "change", "message"),
    [
        (GPU, "image.repository=", "Set image.repository"),
        (GPU, "vllm.model=", "Set vllm.model"),
        (GPU, "mode=tgi", "must be one of 'vllm', 'sglang', 'proxy'"),
        (GPU, "mode=sglang", "Set sglang.model"),
        (SGLANG, "sglang.args={--host=::}", "sglang.args has --host"),
        (GPU, "vllm.args={--grpc}", "needs an HTTP front end"),
        (GPU, "vllm.frontEnd=go", "/vllm/frontEnd"),
        (SGLANG, "sglang.frontEnd=rust", "only before SGLang's Python server"),
        (GPU, "vllm.frontEnd=rust,env[0].name=VLLM_USE_RUST_FRONTEND", "not both"),
        (GPU, "settings.admin_port=9000", "on service.port"),
        (GPU, "settings.alert_url=https://hooks.example/a", "from a Secret"),
        (GPU, "replicaCount=2", "'replicaCount' not allowed"),
        (GPU, "vllm.gpus=-1", "/vllm/gpus"),
        (GPU, "drain.timeoutSeconds=25s", "'/drain/timeoutSeconds': got string, want integer"),
        (GPU, "drain.flushSeconds=1", "/drain/flushSeconds"),
        (GPU, "settings.maxConcurrent=8", "maxConcurrent"),
        (GPU, "settings.drain_timeout=600", "Use drain.timeoutSeconds"),
        (GPU, "adminToken.existingSecret=a,settings.tenant_from=api_key", "tenantSecret.existing"),
        (GPU, "settings.admin_token=secret", "Use adminToken.existingSecret"),
        (GPU, "env[0].name=INFERPULSE_CPU_FALLBACK", "It follows vllm.gpus"),
        (GPU, "vllm.args={--port,9000}", "Use host and service.port"),
        (GPU, r"resources.limits.nvidia\.com/gpu=2", "with vllm.gpus"),
        (GPU, "proxy.upstream.image=server", "Set mode to proxy"),
        (GPU, "autoscaling.enabled=true,autoscaling.minReplicas=9", "is above"),
        (GPU, "replicas=2,settings.node_name=a", "every replica the same name"),
        (UNDECIDED, "replicas=1", "persistence.enabled=false to lose it at each rollout"),
        (UNDECIDED, "settings.history=true", "Choose where history"),
        (CPU, "stateClaim=mine", "not both"),
        (CPU, "replicas=2", "cannot share a ReadWriteOnce claim"),
        (CPU, "autoscaling.enabled=true", "cannot share a ReadWriteOnce claim"),
        (CPU, "persistence.size=700Mi", "must hold history_max_bytes (512MiB)"),
        (CPU, "settings.history_max_bytes=2000000000", "(2000000000) and 256Mi"),
        (PROXY, "proxy.upstream.image=", "Set proxy.upstream.image"),
        (PROXY, "proxy.upstreamPort=8000", "must differ"),
        (PROXY, "autoscaling.enabled=true", "the proxy has none"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(values, change, message):
    assert message in refusal(values, f"--set={change}")
