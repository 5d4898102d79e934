"""Every setting. A field's description is its row in the manual."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from inferpulse.config import fields
from inferpulse.config.alerts import parse_alert_urls
from inferpulse.config.base import Settings
from inferpulse.config.export import ExportConfig
from inferpulse.config.tenants import TenantFunction, parse_tenant_from, parse_tenants
from inferpulse.parsing import values
from inferpulse.parsing.environment import PREFIX, read_environment
from inferpulse.schema.catalogue import suggest
from inferpulse.schema.devices import FaultAction
from inferpulse.schema.tenants import Tenant

MAX_NODE_NAME = 253


def _parse_token(value: object) -> SecretStr | None:
    if values.is_none(value.get_secret_value() if isinstance(value, SecretStr) else value):
        return None
    if isinstance(value, SecretStr):
        return value
    return SecretStr(values.parse_token(value))


def _parse_secret(value: object) -> object:
    return None if values.is_none(value) else value


def _parse_node_name(value: object) -> str:
    name = str(value).strip()
    if not isinstance(value, str | int) or not name.isprintable() or len(name) > MAX_NODE_NAME:
        raise ValueError(f"up to {MAX_NODE_NAME} printable characters")
    return name


def _parse_file(value: object) -> Path:
    try:
        return values.parse_folder(value)
    except ValueError:
        raise ValueError("a file's path") from None


def _parse_gateway(value: object) -> str:
    if str(value).strip().lower() not in ("llm-d", "llm_d", "llmd"):
        raise ValueError("llm-d")
    return "llm-d"


def _parse_max_queue(value: object) -> int:
    if values.is_none(value):
        raise ValueError(
            "a number, since none is ambiguous: 0 lets no request wait, and a large one lets many"
        )
    return values.whole_number(0)(value)


def _parse_signal_mode(value: object) -> str:
    try:
        if values.is_none(value):
            return "off"
        return "auto" if str(value).lower() == "auto" or values.parse_switch(value) else "off"
    except ValueError:
        raise ValueError("auto or off") from None


def _parse_devices(value: object) -> tuple[str, ...] | None:
    if value is None or str(value).lower() == "auto":
        return None
    entries = (
        ()
        if str(value).lower() in ("off", "none", "null")
        else tuple(map(str, values.split_list(value)))
    )
    if not all(re.fullmatch(r"[0-9]{1,4}|(GPU|MIG)-[\w/-]+", entry, re.I) for entry in entries):
        raise ValueError("indices or GPU- or MIG- UUIDs, separated by commas, or off")
    return entries


def _parse_xid_actions(value: object) -> dict[int, str]:
    actions = get_args(FaultAction)
    try:
        pairs = values.parse_pairs(value).items()
        return {
            values.whole_number(1)(xid): values.one_of(*actions)(action) for xid, action in pairs
        }
    except ValueError:
        raise ValueError(f"pairs such as 13=reset, with one of {', '.join(actions)}") from None


class Config(Settings):
    """Settings, from arguments or `INFERPULSE_<FIELD>`. Arguments win."""

    admin_token: Annotated[SecretStr | None, BeforeValidator(_parse_token)] = Field(
        default=None,
        description="Bearer token for `/pulse/*`. Unset, one is generated into "
        "`state_dir/admin-token`.",
    )
    metrics_token: Annotated[SecretStr | None, BeforeValidator(_parse_token)] = Field(
        default=None,
        description="Bearer token that adds the series by tenant, and exemplars, to a scrape. It "
        "opens nothing else.",
    )
    state_dir: fields.Folder = Field(
        default=None,
        description="Holds history, incidents and the generated token. Unset, "
        "`$XDG_STATE_HOME/inferpulse` or `~/.local/state/inferpulse`, else a temporary folder.",
    )
    node_name: Annotated[str | None, fields.optional(_parse_node_name)] = Field(
        default=None,
        description="Names this node in history, in incidents and on every screen, but never to a "
        "client. Unset, the host's name.",
    )
    alert_url: Annotated[tuple[SecretStr, ...], BeforeValidator(parse_alert_urls)] = Field(
        default=(),
        description="Where [alerts](alerts.md) are sent: one or more URLs, with commas or spaces "
        "between them.",
    )
    history: fields.Switch = Field(
        default=True, description="Keep a [row for each request](history.md) in `state_dir`."
    )
    history_max_bytes: Annotated[int, BeforeValidator(values.parse_size)] = Field(
        default=512 * 2**20,
        description="Size of history's files together, as in `1GiB`. The oldest rows go first.",
    )
    inference_paths: fields.Routes = Field(
        default=(),
        description="Further paths to track, for POST and PUT, or for one method as in `GET /ask`. "
        "`*` or `{name}` stands for one segment.",
    )
    health_path: fields.Route = Field(default="/health", description="Where health is served.")
    metrics_path: fields.Route = Field(default="/metrics", description="Where metrics are served.")
    pulse_path: fields.Route = Field(default="/pulse", description="The admin routes' prefix.")
    progress_interval: fields.Duration = Field(
        default=1.0, description="Time between a request's progress events; 0 sends every update."
    )
    engine_hooks: fields.Switch = Field(
        default=False,
        description="Hook the engine's scheduler. Its processes read it from the environment only; "
        "`inferpulse serve` turns it on.",
    )

    cpu_fallback: fields.Switch = Field(
        default=True,
        description="With no accelerator, `inferpulse serve` runs on the CPU. Off, it stops.",
    )

    tenant_from: Annotated[str | TenantFunction | None, BeforeValidator(parse_tenant_from)] = Field(
        default=None,
        description="Where a request's [tenant](tenants.md) is: `header:NAME`, `body:FIELD`, "
        "`baggage:KEY`, `api_key`, or in Python a function of the ASGI scope.",
    )
    tenants: Annotated[dict[str, Tenant], BeforeValidator(parse_tenants)] = Field(
        default={},
        description="Each tenant's [own settings](tenants.md#listed-tenants), by name, as JSON.",
    )
    tenants_file: Annotated[Path | None, fields.optional(_parse_file)] = Field(
        default=None,
        description="In place of `tenants`: a [JSON or YAML file](tenants.md#changing-tenants) "
        "that holds them, and is read again when it changes.",
    )
    tenant_secret: Annotated[SecretStr | None, BeforeValidator(_parse_secret)] = Field(
        default=None,
        description="Keys the hash that names an API key. Unset, one is generated into "
        "`state_dir/tenant-secret`.",
    )

    gateway: Annotated[Literal["llm-d"] | None, fields.optional(_parse_gateway)] = Field(
        default=None,
        description="`llm-d`, if that [gateway](sharing.md#behind-a-gateway) sets each request's "
        "tenant, priority and targets. Unset, its headers are ignored.",
    )
    first_token_target: fields.Deadline = Field(
        default=None,
        description="[Target](sharing.md#targets) for the time from receipt to the first token.",
    )
    token_time_target: fields.Deadline = Field(
        default=None, description="Target for the mean time between a request's tokens."
    )

    admission: Annotated[
        Literal["fixed", "adaptive"], BeforeValidator(values.one_of("fixed", "adaptive"))
    ] = Field(
        default="fixed",
        description="`adaptive` [finds its own limits](admission.md#adaptive-admission). Those "
        "below apply too, if set.",
    )
    max_concurrent: fields.Limit = Field(default=None, description="Requests served at once.")
    max_queue: Annotated[int, BeforeValidator(_parse_max_queue)] = Field(
        default=0,
        description="Requests that may wait for a slot. If it is not given, adaptive admission "
        "lets 10,000 wait.",
    )
    max_kv_usage: Annotated[float | None, fields.optional(values.parse_ratio)] = Field(
        default=None, description="KV-cache use at which new requests wait or are refused."
    )
    max_queued_bytes: Annotated[int, BeforeValidator(values.parse_size)] = Field(
        default=2**30,
        description="Size of the bodies that have no slot yet in one worker, together. Past it, "
        "the upload that has been silent longest is refused.",
    )
    queue_timeout: fields.Deadline = Field(
        default=30.0,
        description="Longest wait for a slot. If it is not given, adaptive admission has none.",
    )
    first_token_timeout: fields.Deadline = Field(
        default=None, description="Longest time from receipt to the first token."
    )
    request_timeout: fields.Deadline = Field(
        default=None, description="Longest time from receipt to the end of the answer."
    )

    stall_timeout: fields.Timeout = Field(
        default=60.0, description="Time with work and no progress that counts as a stall."
    )
    app_health_path: Annotated[str | None, fields.optional(values.parse_route)] = Field(
        default="/health", description="The wrapped app's own health route, asked when ours is."
    )
    app_health_timeout: fields.Timeout = Field(
        default=5.0, description="Longest wait for that route, unless requests make progress."
    )
    unready_on: fields.Conditions = Field(
        default=(), description="Further conditions that fail readiness."
    )
    restart_on: fields.Conditions = Field(
        default=(), description="Further conditions that fail liveness."
    )
    drain_notice: Annotated[float, fields.with_none_as(0.0, values.parse_duration)] = Field(
        default=0.0, description="How long a draining node still takes new requests."
    )
    drain_timeout: Annotated[float, fields.timeout(values.parse_duration)] = Field(
        default=25.0, description="After SIGTERM and the notice, the time left to running requests."
    )
    companion: Annotated[
        Literal["auto", "process", "thread"],
        BeforeValidator(values.one_of("auto", "process", "thread")),
    ] = Field(
        default="auto",
        description="Where [the companion](companion.md) runs. `auto` is a `process` under an "
        "engine, the proxy or several workers, and otherwise a `thread`.",
    )
    handle_signals: Annotated[Literal["auto", "off"], BeforeValidator(_parse_signal_mode)] = Field(
        default="auto", description="`auto` drains on SIGTERM under a known server; `off` does not."
    )

    load_header: fields.Switch = Field(
        default=False,
        description="Send `endpoint-load-metrics` on every tracked response, not only on request.",
    )
    admin_port: Annotated[int | None, fields.optional(values.whole_number(1, 65535))] = Field(
        default=None,
        description="With `engine_hooks` and no middleware: the port on which "
        "[the engine alone](front-ends.md#the-engine-alone) "
        "serves `/health`, `/metrics` and `/pulse`.",
    )
    admin_host: str = Field(default="127.0.0.1", description="The address that `admin_port` binds.")
    agent_port: Annotated[int | None, fields.optional(values.whole_number(1, 65535))] = Field(
        default=None, description="TCP port that answers HAProxy's `agent-check`."
    )
    agent_host: str = Field(default="127.0.0.1", description="The address that port binds.")

    gpu_interval: fields.PositiveDuration = Field(
        default=1.0, description="Time between readings of the GPUs and of host memory."
    )
    devices: Annotated[tuple[str, ...] | None, BeforeValidator(_parse_devices)] = Field(
        default=None,
        description="GPUs to monitor, as UUIDs or `nvidia-smi` indices; `off` for none. Unset, "
        "those that the engine uses, else the visible ones.",
    )
    xid_actions: Annotated[dict[int, FaultAction], BeforeValidator(_parse_xid_actions)] = Field(
        default={}, description="Overrides for the Xid table, such as `13=reset,63=notice`."
    )

    export: ExportConfig = Field(default_factory=ExportConfig)
    journal_dir: fields.Folder = Field(default=None, description="Where every event is written.")
    journal_max_bytes: Annotated[int, BeforeValidator(values.parse_size)] = Field(
        default=256 * 2**20,
        description="Size of that folder's journal files together, as in `1GiB`.",
    )

    strict: fields.Switch = Field(
        default=False, description="Raise inferpulse's own errors and check every event. For tests."
    )

    @property
    def exit_budget(self) -> float:
        """Seconds from SIGTERM to exit, at most: the notice, the timeout and the flush."""
        return self.drain_notice + self.drain_timeout + max(self.export.export_timeout, 5.0)

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        paths = [self.health_path, self.metrics_path, self.pulse_path]
        if len(set(paths)) < len(paths) or "/" in paths:
            raise ValueError(
                "health_path, metrics_path and pulse_path must differ from each other and from /."
            )
        return self

    @model_validator(mode="after")
    def _check_tenants(self) -> Self:
        if self.tenants and self.tenants_file is not None:
            raise ValueError("Give tenants or tenants_file, not both.")
        return self


def unknown_variables() -> dict[str, str]:
    """A message for each `INFERPULSE_*` variable that is not a setting."""
    known = [
        f"{PREFIX}{field.upper()}" for field in (*Config.model_fields, *ExportConfig.model_fields)
    ]
    return {
        name: f"{name} is not a setting, and is ignored.{suggest(name, known)}"
        for field in read_environment()
        if (name := f"{PREFIX}{field.upper()}") not in known
    }
