"""Runs the engine contract on releases of vLLM, and writes the results into docs/vllm.md.

Each release gets an environment of its own, `.venv-vllm-VERSION`, of up to 9 GB. With versions as
arguments it runs only those, and keeps the other rows.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from packaging.version import Version

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/vllm.md"
TABLE = re.compile(r"(<!-- generated: versions -->\n)(.*?)(<!-- end -->)", re.DOTALL)
HEAD = "| vLLM | Hooks | Contract | Failed |\n| --- | --- | --- | --- |\n"
# The last release of each series in the `vllm` extra's range, and two older ones.
VERSIONS = "0.36.0 0.35.0 0.34.0 0.33.0 0.32.0 0.31.0 0.30.0 0.26.0 0.20.2"
# Without cached bytecode every start of vLLM takes twice as long.
ENVIRONMENT = {name: value for name, value in os.environ.items() if "BYTECODE" not in name}


def run(*command: object, check: bool = True, **variables: str) -> str:
    words, environment = list(map(str, command)), {**ENVIRONMENT, **variables}
    done = subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    if check:
        done.check_returncode()
    return done.stdout


def try_version(version: str) -> str:
    """Returns its row of the table."""
    folder, uv = ROOT / f".venv-vllm-{version}", ROOT / ".tools/bin/uv"
    run(uv, "venv", "--allow-existing", "--python", sys.executable, folder)
    run(uv, "pip", "install", "--python", folder, "-e", ".", f"vllm=={version}")
    probed = run(folder / "bin/python", "-m", "inferpulse_app.engines.vllm.hook_probe")
    hooks = json.loads(probed.splitlines()[-1])["result"]["hooks"]
    part = "" if hooks == "scheduler" else "without_hooks"
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        pytest = sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}"
        chosen = "tests/contract", "-k", "vllm and not (vllm-rust or vllm-alone)", "-m", part
        run(*pytest, *chosen, check=False, CONTRACT_VLLM=str(folder), **port_range(version))
        results = {
            case.attrib["name"]: not any(child.tag != "properties" for child in case)
            for case in ElementTree.parse(report).iter("testcase")
        }
    failed = ", ".join(f"`{name}`" for name, passed in results.items() if not passed)
    count = f"{sum(results.values())} of {len(results)}{' that need no hooks' if part else ''}"
    row = f"| {version} | `{hooks or 'null'}` | {count} | {failed or 'none'} |\n"
    print(row, end="", flush=True)
    return row


def port_range(version: str) -> dict[str, str]:
    """The tests choose their ports by this, so that runs side by side seldom share a range."""
    return {"PYTEST_XDIST_WORKER": f"gw{Version(version).minor}"}


def main(versions: list[str]) -> None:
    with ThreadPoolExecutor(2) as pool:
        new_rows = list(pool.map(try_version, versions))
    page = PAGE.read_text()
    (table,) = TABLE.finditer(page)
    rows = [*table[2].splitlines(keepends=True)[2:], *new_rows]
    by_version = {Version(row.split()[1]): row for row in rows}
    body = "".join(by_version[version] for version in sorted(by_version, reverse=True))
    PAGE.write_text(page[: table.start(2)] + HEAD + body + page[table.end(2) :])
    sys.exit(not all(row.endswith("| none |\n") for row in new_rows))


if __name__ == "__main__":
    main(sys.argv[1:] or VERSIONS.split())
