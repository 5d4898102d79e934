"""Whether the configured OTLP collector takes an export. An empty one is sent."""

import asyncio
import os
import re
import ssl
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import aiohttp

from inferpulse import ConfigError, ExportConfig
from inferpulse.common.otel.destinations import SIGNALS, find_destination
from inferpulse.schema.telemetry import Signal
from inferpulse_app.client.connection import describe_network_error
from inferpulse_app.diagnosis.finding import Finding

_SERVICES = {
    "traces": "trace.v1.TraceService",
    "metrics": "metrics.v1.MetricsService",
    "logs": "logs.v1.LogsService",
}


class _Target(NamedTuple):
    signal: str
    url: str
    protocol: str


async def check_collector() -> list[Finding]:
    try:
        config = ExportConfig()
    except ConfigError:
        return [Finding("collector", "info", "not tried, since an export setting is bad")]
    targets = [target for signal in SIGNALS if (target := _target(config, signal))]
    if not targets:
        return [Finding("collector", "info", "no OTLP export is configured")]
    return await asyncio.gather(*(_try(target, config.export_timeout) for target in targets))


def _variable(signal: str, name: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _target(config: ExportConfig, signal: Signal) -> _Target | None:
    destination = find_destination(config, signal)
    if destination is None or destination.protocol is None:
        return None
    url = destination.endpoint or _variable(signal, "ENDPOINT")
    # As the official exporters read them: a signal's own variable holds its whole URL.
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT", "").strip()
    if destination.protocol == "http" and not (destination.endpoint or own):
        url = f"{url.rstrip('/')}/v1/{signal}"
    if destination.protocol == "grpc" and "://" not in url:
        url = f"{'http' if _variable(signal, 'INSECURE').lower() == 'true' else 'https'}://{url}"
    return _Target(signal, url, destination.protocol)


async def _try(target: _Target, timeout: float) -> Finding:
    pairs = (pair.partition("=") for pair in _variable(target.signal, "HEADERS").split(","))
    headers = {unquote(k).strip().lower(): unquote(v).strip() for k, sign, v in pairs if sign}
    over_grpc = target.protocol == "grpc"
    try:
        async with asyncio.timeout(timeout):
            problem = await (_over_grpc if over_grpc else _over_http)(target, headers)
    except TimeoutError:
        problem = f"no answer in {timeout:g} s"
    except aiohttp.ClientError as error:
        problem = describe_network_error(error)
    except OSError as error:
        problem = f"an OTEL_* certificate or key cannot be read ({error.strerror})"
    except ValueError:
        problem = "its address or OTEL_EXPORTER_OTLP_HEADERS is not valid"
    shown = re.sub(r"(?<=://).*@|^[^/]*@|\?.*", "", target.url)
    where = f"{target.signal} to {shown} over {'gRPC' if over_grpc else 'HTTP'}"
    return Finding("collector", "fail" if problem else "ok", f"{where}: {problem or 'accepted'}")


def _tls_files(signal: str) -> list[str | None]:
    names = ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")
    return [_variable(signal, name) or None for name in names]


async def _over_http(target: _Target, headers: dict[str, str]) -> str | None:
    authority, key, certificate = _tls_files(target.signal)
    tls: ssl.SSLContext | bool = True
    if target.url.startswith("https"):
        tls = ssl.create_default_context(cafile=authority)
        if certificate:
            tls.load_cert_chain(certificate, key)
    headers = {**headers, "content-type": "application/x-protobuf"}
    async with (
        aiohttp.ClientSession(trust_env=False) as session,
        session.post(target.url, headers=headers, ssl=tls, allow_redirects=False) as response,
    ):
        if not 200 <= response.status < 300:
            return f"HTTP {response.status}"
        return "a web page answered" if response.content_type == "text/html" else None


async def _over_grpc(target: _Target, headers: dict[str, str]) -> str | None:
    import grpc  # type: ignore[import-untyped]

    address, options = (
        urlsplit(target.url).netloc.rpartition("@")[2],
        [("grpc.enable_http_proxy", 0)],
    )
    if target.url.startswith("https"):
        files = [name and Path(name).read_bytes() for name in _tls_files(target.signal)]  # noqa: ASYNC240
        channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*files), options)
    else:
        channel = grpc.aio.insecure_channel(address, options)
    async with channel:
        method = f"/opentelemetry.proto.collector.{_SERVICES[target.signal]}/Export"
        try:
            await channel.unary_unary(method)(b"", metadata=tuple(headers.items()))
        except grpc.aio.AioRpcError as error:
            return f"gRPC status {error.code().name}"
    return None
