"""Versions, and the settings that a server started from this shell would get."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from inferpulse import Config, ConfigError, ExportConfig, __version__
from inferpulse.config import unknown_variables
from inferpulse.config.base import SECRET_FIELDS
from inferpulse.config.tenants_file import parse_tenants_file, read_bytes
from inferpulse.parsing.environment import PREFIX, read_environment
from inferpulse_app.diagnosis.finding import Finding
from inferpulse_app.engines import launchers
from inferpulse_app.local_settings import state_folders

_PACKAGES = ("fastapi", "uvicorn", "opentelemetry-sdk", "nvidia-ml-py")


def versions() -> dict[str, str | None]:
    engines = [launcher.PACKAGE for launcher in launchers().values()]
    found = {name: _version_of(name) for name in (*engines, *_PACKAGES)}
    return {"inferpulse": __version__, "python": platform.python_version(), **found}


def check_versions() -> Iterator[Finding]:
    listed = ", ".join(f"{name} {version}" for name, version in versions().items() if version)
    yield Finding("versions", "info", listed)


def check_settings() -> Iterator[Finding]:
    config, bad = None, []
    # Checked separately, since an error in the export settings would hide the others.
    try:
        config = Config(export=ExportConfig.model_construct())
        if (path := config.tenants_file) is not None:
            parse_tenants_file(read_bytes(path), path)
    except ConfigError as error:
        bad.append(str(error))
    try:
        ExportConfig()
    except ConfigError as error:
        bad.append(str(error))
    yield from (Finding("settings", "fail", message) for message in bad)
    yield from (Finding("settings", "warn", message) for message in unknown_variables().values())
    if config is None or bad:
        return
    chosen = [
        f"{PREFIX}{name.upper()}={'(hidden)' if name in SECRET_FIELDS else value}"
        for name, value in sorted(read_environment().items())
        if name in Config.model_fields or name in ExportConfig.model_fields
    ]
    yield Finding("settings", "ok", " ".join(chosen) or "all at their defaults")
    if (folder := next(filter(_can_write, state_folders()), None)) is not None:
        yield Finding("settings", "ok", f"the state folder is {folder}")
    else:
        detail = "the state folder cannot be written, so no incident or token could be kept"
        yield Finding("settings", "fail", detail)
    if config.admin_port is not None and not config.engine_hooks:
        detail = "plain `vllm serve` and `sglang serve` ignore admin_port without engine_hooks"
        yield Finding("settings", "warn", detail)
    if config.journal_dir is not None and not _can_write(config.journal_dir):
        yield Finding("settings", "fail", f"the journal cannot be written in {config.journal_dir}")


def _can_write(folder: Path) -> bool:
    """Checks the nearest existing parent, so that nothing is created."""
    nearest = next(p for p in (folder.absolute(), *folder.absolute().parents) if os.path.exists(p))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
