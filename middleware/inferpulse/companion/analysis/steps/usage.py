"""What each tenant's requests have used, lost and cost others, since the node started."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import asdict

from inferpulse.companion.analysis.requests.costs import Delay
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.targets import cause_of_miss
from inferpulse.companion.analysis.steps.attainment import RecentAttainment
from inferpulse.schema.codes import DelayCause
from inferpulse.schema.timeline import CACHE_COUNTS, Cache, is_uncounted

# Besides the listed tenants: those with a row of their own, and the first of them, with a label.
MAX_UNLISTED = 1000
MAX_UNLISTED_LABELS = 32
_MAX_EVER_LISTED = 1024
_MAX_MODELS = 1000


@dataclass(slots=True)
class TenantUsage:
    """`None` is a total to which nothing known has been added."""

    # Its value for the `tenant` label. It is empty for requests with no tenant.
    label: str
    requests: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    gpu_seconds: float | None = None
    energy_joules: float | None = None
    # Of `requests`, those whose input or output tokens are not known.
    uncounted_requests: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    lost_s: dict[DelayCause, float] = field(default_factory=dict)
    delayed_others_s: float = 0.0
    met_targets: int = 0
    missed_targets: int = 0
    # The output tokens of those that met them.
    good_tokens: int | None = None
    misses: Counter[str] = field(default_factory=Counter)
    # By each of the five counts: its prompts' tokens, and the time to compute them.
    cache_tokens: Counter[str] = field(default_factory=Counter)
    cache_s: dict[str, float] = field(default_factory=dict)
    # The tokens that were computed again, by any tenant, because this one had pushed them out.
    pushed_out_tokens: int = 0


class UsageTable:
    """One thread at a time changes it. `rows` is safe to call on any other."""

    def __init__(self, listed: Iterable[str]) -> None:
        self._rows: dict[str | None, TenantUsage] = {}
        self._rest = "other"
        self._listed = self._unlisted = self._labels = 0
        self.list_tenants(listed)
        # Of requests that were served.
        self._models: set[str | None] = set()
        # A tenant that was served has no row of its own.
        self.has_overflowed = False
        self.recent = RecentAttainment()

    def list_tenants(self, names: Iterable[str]) -> None:
        """A tenant that has a row keeps its label, so that no counter falls."""
        for name in names:
            if name != "*" and name not in self._rows and self._listed < _MAX_EVER_LISTED:
                self._rows[name], self._listed = TenantUsage(name), self._listed + 1
                self._rest = "*" if name == "other" else self._rest

    def rows(self) -> dict[str | None, TenantUsage]:
        return self._rows.copy()

    def row(self, tenant: str | None, *, trusted: bool) -> TenantUsage:
        """Anyone can invent a name, so only a request that was served adds a row."""
        if (row := self._rows.get(tenant)) is not None:
            return row
        label = tenant or ""
        if tenant is not None and tenant != self._rest:
            if not trusted or self._unlisted >= MAX_UNLISTED:
                self.has_overflowed |= trusted
                return self.row(self._rest, trusted=True)
            self._unlisted += 1
            label = tenant if self._labels < MAX_UNLISTED_LABELS else self._rest
            self._labels += 1
        row = self._rows[tenant] = TenantUsage(label)
        return row

    def names_of(self, record: Record) -> tuple[str | None, str | None]:
        """The tenant and the model under which history keeps its usage. History has room for any
        number of them, but not for those that an unserved caller invents."""
        if _was_served(record):
            return record.tenant, record.model
        is_known = record.tenant is None or record.tenant in self._rows
        is_our_fault = record.outcome != "rejected" and (record.http.status_code or 0) >= 500
        model = record.model if record.model in self._models or is_our_fault else None
        return record.tenant if is_known else self._rest, model

    def count_delays(self, record: Record, delays: Iterable[Delay]) -> None:
        row = self._row_of(record)
        if (cause := cause_of_miss(record)) is not None:
            row.misses[cause] += 1
            self.recent.add(record.ended_at or 0, row.label, f"missed:{cause}")
        for delay in delays:
            row.lost_s[delay.cause] = row.lost_s.get(delay.cause, 0) + delay.seconds
            if delay.tenant is not None:
                self.row(delay.tenant, trusted=True).delayed_others_s += delay.seconds

    def count_cache(self, record: Record, cache: Cache) -> None:
        row = self._row_of(record)
        row.cache_tokens.update({name: getattr(cache, name) for name in CACHE_COUNTS})
        for name, seconds in asdict(cache.seconds).items() if cache.seconds else ():
            row.cache_s[name] = row.cache_s.get(name, 0) + seconds
        if cache.evicted:
            self.row(cache.evicted_by, trusted=True).pushed_out_tokens += cache.evicted

    def count_request(self, record: Record) -> None:
        row = self._row_of(record)
        row.outcomes[record.outcome or "failed"] += 1  # with none, its worker has died
        if record.met_targets is not None:
            self._count_attainment(record, row)
        if record.outcome == "rejected":
            return
        if _was_served(record) and len(self._models) < _MAX_MODELS:
            self._models.add(record.model)
        row.requests += 1
        row.uncounted_requests += is_uncounted(
            record.operation, record.counts.input, record.output_tokens
        )
        if (tokens := record.counts.input) is not None:
            row.input_tokens = (row.input_tokens or 0) + tokens
        if (tokens := record.output_tokens) is not None:
            row.output_tokens = (row.output_tokens or 0) + tokens
        if (tokens := record.cached_tokens) is not None:
            row.cached_tokens = (row.cached_tokens or 0) + tokens

    def _count_attainment(self, record: Record, row: TenantUsage) -> None:
        at, met = record.ended_at or 0, bool(record.met_targets)
        row.met_targets += met
        row.missed_targets += not met
        self.recent.add(at, row.label, "met" if met else "missed")
        if met and (tokens := record.output_tokens) is not None:
            row.good_tokens = (row.good_tokens or 0) + tokens
            self.recent.add(at, row.label, "tokens", tokens)

    def _row_of(self, record: Record) -> TenantUsage:
        return self.row(record.tenant, trusted=_was_served(record))


def _was_served(record: Record) -> bool:
    return record.outcome == "completed" or record.ttft_s is not None or record.account is not None
