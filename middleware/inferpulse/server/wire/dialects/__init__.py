"""One module for each API. Each names its reader `DIALECT`, and is found by being here."""

import importlib
import pkgutil

from inferpulse.server.wire.dialect import Dialect

DIALECTS: list[Dialect] = sorted(
    (
        importlib.import_module(module.name).DIALECT
        for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    ),
    key=lambda dialect: (dialect.recognition_order is None, dialect.recognition_order),
)
RECOGNISED_ANYWHERE = [dialect for dialect in DIALECTS if dialect.recognition_order is not None]
