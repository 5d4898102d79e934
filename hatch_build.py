"""Compiles `_fast_send.c` into the package. With no compiler, the package is built without it."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

MODULE = "inferpulse.asgi._fast_send"
SOURCE = Path("middleware/inferpulse/asgi/_fast_send.c")


class CompileHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        # Debug information holds the build's path, so two builds of one source would differ.
        extension = Extension(MODULE, [str(SOURCE)], extra_compile_args=["-g0"], optional=True)
        command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
        command.build_lib = command.build_temp = self._folder.name
        command.ensure_finalized()
        command.run()
        if not (built := Path(command.get_ext_fullpath(MODULE))).exists():
            return
        if version == "editable":
            installed = SOURCE.with_name(built.name)
            installed.unlink(missing_ok=True)  # written over, it would crash a process that has it
            shutil.copy(built, installed)
        else:
            build_data["force_include"][str(built)] = str(built.relative_to(self._folder.name))
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
