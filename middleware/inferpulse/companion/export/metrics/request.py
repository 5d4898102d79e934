"""Counters and histograms of requests, kept up to date from their events."""

from collections import Counter
from collections.abc import Callable
from typing import get_args

from inferpulse.companion.events.bus import Bus
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.catalogue import OUTCOME_KINDS
from inferpulse.schema.codes import Unparsed
from inferpulse.schema.event import Event
from inferpulse.schema.series import Exemplar, Histogram, Labels, Metric, Series

MAX_MODEL_LABELS = 32

_GEN_AI = ("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model")
_TOKEN_FIELDS = [(kind, f"{kind}_tokens") for kind in ("input", "output", "cached")]
_WAIT_BOUNDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60, 120, 300, 600),
)

TOKENS = Metric(
    "inferpulse.tokens",
    "counter",
    "",
    "Input, output and cached tokens of ended requests, where the count is known.",
    ("type", "model"),
)
UNPARSED = Metric(
    "inferpulse.unparsed_requests",
    "counter",
    "",
    "Requests whose response could not be read in full.",
    ("reason",),
)
# The gen_ai histograms have the buckets of OpenTelemetry's GenAI conventions, and further ones
# at the ends, where those stop short of a fast card or a long wait.
DURATION = Metric(
    "gen_ai.server.request.duration",
    "histogram",
    "s",
    "Time from receipt to the outcome. Rejected requests are left out.",
    (*_GEN_AI, "error.type"),
    tuple(round(0.01 * 2**power, 2) for power in range(18)),
)
FIRST_TOKEN = Metric(
    "gen_ai.server.time_to_first_token",
    "histogram",
    "s",
    "Time from receipt to the first token, for completed requests.",
    _GEN_AI,
    (
        *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
        *(15, 20, 30, 45, 60, 120, 300, 600),
    ),
)
PER_TOKEN = Metric(
    "gen_ai.server.time_per_output_token",
    "histogram",
    "s",
    "Mean time for each token after the first, for completed requests.",
    _GEN_AI,
    (
        *(0.001, 0.002, 0.004, 0.006, 0.008),
        *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 10),
    ),
)
QUEUE = Metric(
    "inferpulse.queue_time",
    "histogram",
    "s",
    "Time in the admission queue and the engine's, before execution starts.",
    bounds=_WAIT_BOUNDS,
)
PREFILL = Metric(
    "inferpulse.prefill_time",
    "histogram",
    "s",
    "Time to compute a prompt. Needs engine hooks.",
    bounds=_WAIT_BOUNDS,
)
INTER_TOKEN = Metric(
    "inferpulse.inter_token_time",
    "histogram",
    "s",
    "Time between a sequence's tokens. Needs engine hooks, since a chunk is not a token.",
    bounds=(0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 30),
)


class RequestMetrics(Restorable):
    SAVED = (
        "inter_token",
        "output_tokens",
        "uncounted_requests",
        "_models",
        "_counters",
        "_histograms",
        "_tokens",
        "_unparsed",
    )

    def __init__(self, bus: Bus, engine_name: Callable[[], str | None]) -> None:
        self._bus = bus
        self._engine_name = engine_name
        self.inter_token = Histogram(INTER_TOKEN.bounds)
        self._on_sample: list[Callable[[Metric, Labels, float], None]] = []
        self.output_tokens = 0
        # Ended requests that generated something, in a number of tokens that is not known.
        self.uncounted_requests = 0
        self._models: set[str] = set()
        self._counters: dict[Metric, Counter[Labels]] = {
            TOKENS: Counter(),
            UNPARSED: Counter({(why,): 0 for why in get_args(Unparsed)}),
        }
        self._histograms: dict[str, dict[Labels, Histogram]] = {
            metric.name: {} for metric in (DURATION, FIRST_TOKEN, PER_TOKEN, QUEUE, PREFILL)
        }
        self._histograms[INTER_TOKEN.name] = {(): self.inter_token}
        self._tokens, self._unparsed = self._counters.values()
        bus.consume(OUTCOME_KINDS, self._on_outcome)
        bus.consume(["request_execution_started"], self._on_execution)
        bus.consume(["prefill_completed"], self._on_prefill)

    @property
    def provider(self) -> str:
        return self._engine_name() or "unknown"

    def on_sample(self, callback: Callable[[Metric, Labels, float], None]) -> None:
        """It is called under the lock with each histogram sample, but for those of every token."""
        self._on_sample.append(callback)

    def collect(self) -> list[Series]:
        """The caller holds the lock. These are copies, safe to use afterwards."""
        series = [Series(metric, dict(counts)) for metric, counts in self._counters.items()]
        for metric in (DURATION, FIRST_TOKEN, PER_TOKEN, QUEUE, PREFILL, INTER_TOKEN):
            points = self._histograms[metric.name]
            series.append(Series(metric, {key: value.copy() for key, value in points.items()}))
        return series

    def note_token_gap(self, request_id: str, seconds: float) -> None:
        now = self._bus.unix_time(self._bus.clock.monotonic())
        self.inter_token.set_exemplar(Exemplar(now, seconds, request_id))

    def _on_execution(self, event: Event) -> None:
        self._observe(QUEUE, (), event.data["queue_s"], event)

    def _on_prefill(self, event: Event) -> None:
        self._observe(PREFILL, (), event.data["duration_s"], event)

    def _on_outcome(self, event: Event) -> None:
        outcome, data = OUTCOME_KINDS[event.kind], event.data
        if outcome == "rejected":
            return
        completed = outcome == "completed"
        model = self._model_label(data["model"], trusted=completed)
        labels = data["operation"], self.provider, model
        error_type = "" if completed else data["reason"] or outcome
        self._observe(DURATION, (*labels, error_type), data["duration_s"], event)
        if completed:
            self._observe(FIRST_TOKEN, labels, data["ttft_s"], event)
            self._observe(PER_TOKEN, labels, data["time_per_output_token_s"], event)
        for kind, field in _TOKEN_FIELDS:
            if (count := data[field]) is not None:
                self._tokens[kind, model] += count
        if data["output_tokens"] is not None:
            self.output_tokens += data["output_tokens"]
        elif data["operation"] != "embeddings" and (completed or data["ttft_s"] is not None):
            self.uncounted_requests += 1
        if data["unparsed"] is not None:
            self._unparsed[(data["unparsed"],)] += 1

    def _model_label(self, model: str | None, *, trusted: bool) -> str:
        """Anyone can name a model in a request, so only a success can add a label value."""
        if model in self._models:
            return model
        if model is None or not trusted:
            return ""
        if len(self._models) >= MAX_MODEL_LABELS:
            return "other"
        self._models.add(model)
        return model

    def _observe(self, metric: Metric, labels: Labels, value: float | None, event: Event) -> None:
        if value is None or value < 0:
            return
        points = self._histograms[metric.name]
        if (histogram := points.get(labels)) is None:
            histogram = points[labels] = Histogram(metric.bounds)
        histogram.observe(value)
        if event.request_id is not None:
            histogram.set_exemplar(Exemplar(event.time, value, event.request_id))
        for notify in self._on_sample:
            notify(metric, labels, value)
