"""What a card's cores and memory really do, from its performance counters (GPM, Hopper on)."""

import math
import time
from typing import Any

import pynvml

from inferpulse.companion.devices.nvidia.calls import FUNCTION_NOT_FOUND, NOT_SUPPORTED, Calls

# NVML wants two samples to be over 100 ms apart.
SHORTEST_SPAN_S = 0.15
_METRIC_IDS = {"sm_activity_ratio": 2, "tensor_activity_ratio": 5, "memory_bandwidth_ratio": 10}
# The counters and their clock are not sampled at one instant, so a full card can read above 100.
_HIGHEST_PERCENT = 105


class Gpm:
    def __init__(self, calls: Calls, card: Any, instance_id: int | None) -> None:
        self._calls = calls
        self._card = card
        self._instance_id = instance_id
        self._supported: bool | None = None
        # The older, then the newer.
        self._samples: list[Any] = []
        self._sampled_at = -math.inf
        self._values: dict[str, float | None] = {}

    def read(self) -> dict[str, float | None]:
        """Averages since the call before, so the first gives none."""
        now = time.monotonic()
        if now - self._sampled_at < SHORTEST_SPAN_S:
            return self._values
        has_older = self._sampled_at != -math.inf
        self.forget()
        if self._prepare() and self._take_sample():
            self._sampled_at = now
            self._values = self._compare() if has_older else {}
            self._samples.reverse()
        return self._values

    def forget(self) -> None:
        self._sampled_at, self._values = -math.inf, {}

    def close(self) -> None:
        while self._samples:
            self._calls.get("nvmlGpmSampleFree", self._samples.pop())

    def _prepare(self) -> bool:
        if self._supported is None:
            calls = Calls()
            if (answer := calls.get("nvmlGpmQueryDeviceSupport", self._card)) is not None:
                self._supported = bool(answer.isSupportedDevice)
            elif calls.errors & {NOT_SUPPORTED, FUNCTION_NOT_FOUND}:
                self._supported = False
        while self._supported and len(self._samples) < 2:
            if (sample := self._calls.get("nvmlGpmSampleAlloc")) is None:
                return False
            self._samples.append(sample)
        return bool(self._supported)

    def _take_sample(self) -> bool:
        get, newer = self._calls.get, self._samples[1]
        if self._instance_id is None:
            return get("nvmlGpmSampleGet", self._card, newer) is not None
        return get("nvmlGpmMigSampleGet", self._card, self._instance_id, newer) is not None

    def _compare(self) -> dict[str, float | None]:
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_METRIC_IDS)
        query.sample1, query.sample2 = self._samples
        metrics = dict(zip(_METRIC_IDS, query.metrics, strict=False))
        for name, metric in metrics.items():
            metric.metricId = _METRIC_IDS[name]
        if self._calls.get("nvmlGpmMetricsGet", query) is None:
            return {}
        values: dict[str, float | None] = {}
        for name, metric in metrics.items():
            # A metric that failed raises nothing and reads as 0, which would look idle.
            given = float(metric.value) if metric.nvmlReturn == 0 else None
            percent = self._calls.within(name, given, 0, _HIGHEST_PERCENT)
            values[name] = None if percent is None else min(percent / 100, 1.0)
        return values
