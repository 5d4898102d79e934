"""A server whose companion process can be kept from starting."""

from tests.support.servers import ROOT, ProcessServer

# Python runs it at the start of each process that has its folder on the path.
_SITE = """\
import os, sys
if "inferpulse.companion" in sys.orig_argv and os.path.exists({flag!r}):
    os._exit(1)
"""


class Server(ProcessServer):
    def __init__(self, command, folder, *, can_start=True, **settings):
        self._flag = folder / "no-companion"
        (folder / "sitecustomize.py").write_text(_SITE.format(flag=str(self._flag)))
        self.let_start(can_start)
        env = {"PYTHONPATH": f"{ROOT}:{folder}"}
        super().__init__(command, folder, env=env, **{"companion": "process", **settings})

    def let_start(self, can_start):
        if can_start:
            self._flag.unlink(missing_ok=True)
        else:
            self._flag.touch()
