"""The exporters that exist, and those that are open in a process."""

import time
from collections.abc import Callable

from inferpulse.companion.export.console import open_console
from inferpulse.companion.export.exporter import Exporter, ExportSources
from inferpulse.companion.export.otlp import open_otlp
from inferpulse.schema.facts import SpanEnded

# Each returns `None` if the settings do not ask for it. It may block, and import what it needs.
EXPORTERS: tuple[Callable[[ExportSources], Exporter | None], ...] = (open_console, open_otlp)


class Exporters:
    def __init__(self) -> None:
        self.running: list[Exporter] = []

    def open(self, sources: ExportSources) -> None:
        """Once the app has started, since it may set up providers as it does. Blocks."""
        for open_exporter in EXPORTERS:
            with sources.bus.errors.guard("start_up"):
                if (exporter := open_exporter(sources)) is not None:
                    self.running.append(exporter)

    def report(self) -> None:
        for exporter in self.running:
            exporter.report()

    def add_span(self, span: SpanEnded) -> None:
        for exporter in self.running:
            exporter.add_span(span)

    def build_now(self) -> None:
        for exporter in self.running:
            exporter.build_now()

    def add_samples(self, count: int) -> None:
        for exporter in self.running:
            exporter.add_samples(count)

    def close(self, deadline: float) -> None:
        """All flush side by side. Blocks until they have, or until that `time.monotonic()`."""
        for exporter in self.running:
            exporter.close()
        for exporter in self.running:
            exporter.join(max(deadline - time.monotonic(), 0))
