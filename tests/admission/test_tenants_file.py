"""`tenants_file`: how it is read, and how a change reaches a running node."""

import hashlib
from pathlib import Path

import pytest

import inferpulse
from inferpulse.config import ConfigError
from inferpulse.config.tenants_file import parse_tenants_file
from inferpulse.schema.tenants import Tenant
from tests.support.waiting import wait_until

YAML = 'chat:\n  priority: high\n  first_token_target: 500ms\n"*":\n  priority: low\n'
JSON = '{"chat":{"priority":"high","first_token_target":0.5},\n\t"*": {"priority": "low"}}'
TENANTS = {"chat": Tenant("high", first_token_target=0.5), "*": Tenant("low")}


def parse(text, encoding="utf-8"):
    return parse_tenants_file(text.encode(encoding), Path("t.yaml"))


@pytest.mark.parametrize("text", [YAML, JSON, YAML.replace("  ", "\t"), f"# teams\n---\n{YAML}\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_save_it(text, encoding, newline):
    assert parse(text.replace("\n", newline), encoding) == TENANTS


def test_names_and_digests_stay_text_and_entries_can_be_shared():
    found = parse(f"no: &a {{weight: 2}}\n007:\n1.10: {{<<: *a, key_sha256: {'1' * 64}}}")
    shared = Tenant(weight=2, key_sha256=("1" * 64,))
    assert found == {"no": Tenant(weight=2), "007": Tenant(), "1.10": shared}


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (YAML.replace("500ms", "soon"), 3, "bad first_token_target 'soon'"),
        (YAML.replace("priority: low", "priorty: low"), 5, "unknown field 'priorty'"),
        (YAML.replace('"*"', "*"), 4, 'Write * as "*"'),
        (YAML + "chat: {}", 6, "'chat' is given twice"),
        (JSON.replace('"low"', '"lowest"'), 2, "bad priority"),
        (JSON[:-1], 2, "not JSON or YAML"),
        ("a: {}\nb: high", 2, "must be an object"),
        ("a: {key_sha256: sk-secret}", 1, "64 hex digits"),
        ("a: {}\n\0", 2, "control character"),
        ("a: &a {<<: *a}", 1, "nested too deeply"),
        ("[" * 5000, 1, "nested too deeply"),
        ("", 1, "it is empty"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_with_its_line(text, line, cause):
    with pytest.raises(ConfigError, match=f"t.yaml, line {line}: ") as raised:
        parse(text)
    assert cause in str(raised.value)
    assert "sk-secret" not in str(raised.value)


def priority_of(node, tenant="chat"):
    return node.ended(node.post(request_headers={"x-team": tenant}))["priority"]


def test_a_change_reaches_a_running_node_and_a_bad_one_does_not(serve, clock, tmp_path):
    def change(text):
        """As Kubernetes changes a ConfigMap: a link is turned to a new file."""
        (target := tmp_path / f"version-{clock.monotonic()}").write_text(text)
        file.unlink(missing_ok=True)
        file.symlink_to(target)
        clock.advance(1.5)

    file = tmp_path / "tenants.yaml"
    change("{}")
    settings = {"tenant_from": "header:x-team", "tenants_file": file, "state_dir": tmp_path / "s"}
    node = serve(clock=clock, **settings)
    assert priority_of(node) == "normal"
    change(YAML)
    assert (priority_of(node), priority_of(node, "other")) == ("high", "low")
    for text, cause in (("chat: [", "line 1"), (YAML.replace("high", "top"), "line 2")):
        change(text)
        assert cause in node.state()["node"]["warnings"]["tenants_file"]
        assert priority_of(node) == "high"

    restarted = serve(clock=clock, **settings)
    assert priority_of(restarted) == "high"
    assert "line 2" in restarted.state()["node"]["warnings"]["tenants_file"]
    file.unlink()
    clock.advance(1.5)
    assert "No such file" in node.state()["node"]["warnings"]["tenants_file"]
    change("chat: {priority: low}")
    assert "tenants_file" not in node.state()["node"]["warnings"]
    assert priority_of(node) == "low"


def test_a_limit_and_a_key_can_be_added_to_a_node_that_had_neither(serve, tmp_path):
    (file := tmp_path / "tenants.json").write_text("{}")
    node, key = serve(tenant_from="api_key", tenants_file=file), {"authorization": "Bearer k"}
    file.write_text(
        f"search: {{max_concurrent: 1, key_sha256: {hashlib.sha256(b'k').hexdigest()}}}"
    )
    wait_until(lambda: node.ended(node.post(request_headers=key))["tenant"] == "search")
    wait_until(lambda: node.state()["in_flight"] == 0)
    node.send_raw("holder", request_headers=key, before=[{"gate": "go"}])
    node.reached("holder", "request_admitted")
    assert (node.post(request_headers=key).status_code, node.post().status_code) == (429, 200)
    node.open_gate("go")


def test_with_no_good_file_yet_start_up_stops(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read tenants_file .*: No such file"):
        inferpulse.Pulse(inferpulse.Config(tenants_file=tmp_path / "missing"))
    with pytest.raises(ConfigError, match="not both"):
        inferpulse.Config(tenants_file="file", tenants={"a": {}})
