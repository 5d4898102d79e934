"""What `doctor` asks of each engine: is the plugin found, and which hooks would attach."""

import os
from importlib import metadata
from typing import NamedTuple

from inferpulse_app.diagnosis.finding import Finding
from inferpulse_app.diagnosis.probe_process import ProbeFailed, run_probe
from inferpulse_app.engines.launching import is_installed
from inferpulse_app.exits import print_error

IMPORT_TIMEOUT_S = 120.0
_HOOK_LEVELS = {
    "scheduler": "the API server and scheduler hooks fit this {}",
    "api": "only the API server hooks fit this {}",
    None: "no hooks fit this {}, so events would come from the wire only",
}


class EngineChecks(NamedTuple):
    title: str
    package: str
    plugin_group: str
    # The variable that lists the plugins which the engine may load.
    allowlist: str
    # The module that tries the hooks, in a process of its own.
    probe: str
    empty_allows_all: bool = False

    def check_installation(self) -> list[Finding]:
        title = self.title
        if not is_installed(self.package):
            detail = f"{title} is not installed here, so there is none to hook"
            return [Finding("hooks", "info", detail)]
        if "inferpulse" not in metadata.entry_points(group=self.plugin_group).names:
            detail = f"{title} cannot find the plugin for the scheduler hooks: reinstall inferpulse"
            return [Finding("hooks", "warn", detail)]
        if not self._allows_plugin():
            plain = f"plain `{self.package} serve`"
            detail = f"{self.allowlist} lacks inferpulse, so {plain} gets no scheduler hooks"
            return [Finding("hooks", "warn", detail)]
        return [Finding("hooks", "ok", f"the {title} plugin is registered")]

    async def try_hooks(self) -> list[Finding]:
        title = self.title
        if not is_installed(self.package):
            return []
        print_error(
            f"No node is running, so {title} is loaded to try the hooks. That takes a while."
        )
        try:
            found = await run_probe(self.probe, IMPORT_TIMEOUT_S)
        except TimeoutError:
            detail = f"not known: {title} did not load in {IMPORT_TIMEOUT_S:.0f} s"
            return [Finding("hooks", "warn", detail)]
        except ProbeFailed as error:
            return [Finding("hooks", "fail", f"they could not be tried on {title}: {error}")]
        level = _HOOK_LEVELS[found["hooks"]].format(title)
        of_front_end = [Finding("front_end", *one) for one in found["front_end"]]
        if not found["missing"]:
            return [Finding("hooks", "ok", level), *of_front_end]
        detail = f"{level}; missing or changed: {', '.join(found['missing'])}"
        return [Finding("hooks", "warn", detail), *of_front_end]

    def _allows_plugin(self) -> bool:
        allowed = os.environ.get(self.allowlist)
        if allowed is None or (not allowed and self.empty_allows_all):
            return True
        return "inferpulse" in allowed.split(",")
