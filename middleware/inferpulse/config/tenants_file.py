"""Parses `tenants_file`. Importing it loads PyYAML."""

import json
from pathlib import Path

import yaml

from inferpulse.config.base import ConfigError
from inferpulse.config.tenants import TenantsError, check_tenants
from inferpulse.schema.tenants import Tenant

MAX_FILE_BYTES = 1024 * 1024
# A tenant, its field, and an item of a list.
_MAX_DEPTH = 3


def read_bytes(path: Path) -> bytes:
    """Blocks. Raises `ConfigError`, as the next does."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read tenants_file {path}: {error.strerror}.") from None


def parse_tenants_file(content: bytes, path: Path) -> dict[str, Tenant]:
    """JSON is read as the YAML that it also is. An error quotes no line: it may hold a key."""
    lines: dict[tuple[object, ...], int] = {}
    try:
        if len(content) > MAX_FILE_BYTES:
            raise TenantsError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes.")
        text = content.decode(json.detect_encoding(content)).expandtabs(2)
        if (root := yaml.compose(text, yaml.SafeLoader)) is None:
            raise TenantsError("it is empty. For no tenants, write {}.")
        return check_tenants(_as_text(root, (), lines))
    except TenantsError as error:
        line, problem = lines.get(error.path, 1), str(error)
    except UnicodeDecodeError as error:
        line, problem = content.count(b"\n", 0, error.start) + 1, "it is not UTF-8."
    except yaml.reader.ReaderError as error:
        line, problem = text.count("\n", 0, error.position) + 1, "it has a control character."
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        problem = (
            f"it is not JSON or YAML ({' '.join(filter(None, (error.context, error.problem)))})."
        )
        if error.context_mark is not None and error.context_mark.line + 1 != line:
            problem += f" That part begins at line {error.context_mark.line + 1}."
        problem += ' Write * as "*".' * ("alias" in problem)
    except RecursionError:
        line, problem = 1, "it is nested too deeply."
    raise ConfigError(f"Bad tenants_file {path}, line {line}: {problem}")


def _as_text(
    node: yaml.Node, path: tuple[object, ...], lines: dict[tuple[object, ...], int]
) -> object:
    """YAML's own types would make `false` of a tenant called `no`, and a number of `007`."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if len(path) >= _MAX_DEPTH:
        raise TenantsError("it is nested too deeply.", *path[:2])
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item, (*path, None), lines) for item in node.value]
    merged: dict[str, object] = {}
    own: dict[str, object] = {}
    for key, value in node.value:
        name = key.value if isinstance(key, yaml.ScalarNode) else ""
        lines[*path, name] = key.start_mark.line + 1
        if name in own:
            raise TenantsError(f"{name!r:.80} is given twice.", *path, name)
        if name == "<<" and isinstance(shared := _as_text(value, path, lines), dict):
            merged |= shared
        else:
            own[name] = _as_text(value, (*path, name), lines)
    return merged | own
