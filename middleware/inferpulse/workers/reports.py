"""Each row's file of counts and readings, which can be read whatever became of its worker.

A sum is made only from files, one's own included, and a file's counts only rise. So no worker can
show a total that another would later fall short of.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from inferpulse.devices.device import SharedDevice
from inferpulse.export.metrics import usage
from inferpulse.export.metrics.collector import OutputTokens
from inferpulse.export.metrics.request import DURATION
from inferpulse.export.metrics.series import Labels
from inferpulse.steps.attainment import RecentCounts
from inferpulse.workers.counts import Counts, PlacedExemplar, add_all, points_of
from inferpulse.workers.table import WorkerTable


class WorkerReport(msgspec.Struct):
    instance: str = ""
    # Of all the row's holders so far.
    counts: Counts = {}
    # The rest holds only while that instance lives.
    warnings: dict[str, str | None] = {}
    fallbacks: dict[str, str | None] = {}
    failed_checks: list[str] = []
    exporters: dict[str, bool] = {}
    subscribers: int = 0
    devices: list[SharedDevice] = []
    energy_per_token: float | None = None
    incidents: list[dict[str, Any]] = []
    exemplars: list[PlacedExemplar] = []
    attainment: RecentCounts = {}


class Reports:
    """Used on one thread, but `by_row` can be read from any. It is replaced, never changed."""

    def __init__(self, table: WorkerTable, describe: Callable[[], WorkerReport]) -> None:
        self.by_row: dict[int, WorkerReport] = {}
        self._describe = describe
        self._table = table
        self._versions: dict[int, int] = {}
        self.load()
        # Of the row's earlier holders.
        self._inherited = self.by_row.get(table.number, WorkerReport()).counts

    def inherited_duration_labels(self) -> list[Labels]:
        return list(points_of(self._inherited.get("series", {}), DURATION))

    def inherited_tenants(self) -> tuple[list[str], list[str]]:
        """Those with a row of usage, and those with a label."""
        points = points_of(self._inherited.get("series", {}), usage.REQUESTS)
        return list(self._inherited.get("usage", {})), [tenant for tenant, _ in points]

    def save(self) -> None:
        """Raises `OSError`."""
        table, report = self._table, self._describe()
        report.counts = add_all([self._inherited, report.counts])
        if report != self.by_row.get(table.number):
            path = table.report_of(table.number)
            staged = path.with_suffix(".new")
            staged.write_bytes(msgspec.json.encode(report))
            staged.replace(path)
            table.own.report_version += 1
            self._versions[table.number] = table.own.report_version
            self.by_row = {**self.by_row, table.number: report}

    def load(self) -> None:
        for number, row in enumerate(self._table.used()):
            if (version := row.report_version) != self._versions.get(number, 0):
                try:
                    content = self._table.report_of(number).read_bytes()
                except OSError:
                    continue  # keep the last one that was read
                self.by_row = {
                    **self.by_row,
                    number: msgspec.json.decode(content, type=WorkerReport),
                }
                self._versions[number] = version

    def current(self) -> list[WorkerReport]:
        """Of the workers that are alive and not hung, this one first."""
        rows = self._table.own, *self._table.others()
        by_instance = {report.instance: report for report in self.by_row.values()}
        return [by_instance[s.instance_id] for s in rows if s.instance_id in by_instance]

    def total(self, section: str) -> Counts:
        return add_all(report.counts.get(section) for report in self.by_row.values())

    def output_tokens(self) -> OutputTokens:
        return OutputTokens(**self.total("output"))
