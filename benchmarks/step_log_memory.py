"""The memory of one rank's step log, filled past every limit."""

import random
import tracemalloc

from benchmarks.report import row
from inferpulse.companion.analysis.steps import fitting  # noqa: F401 - loaded now, so that numpy is not counted
from inferpulse.companion.analysis.steps.account import Account
from inferpulse.companion.analysis.steps.history import MAX_STEPS
from inferpulse.companion.analysis.steps.rank import Rank

BATCH = 256


def run() -> None:
    """A request arrives and one leaves at every step, which fills all of the logs."""
    tracemalloc.start()
    rng, now = random.Random(1), 0.0
    rank = Rank(0, lambda sequence: None, reports_step_start=True)
    for number in range(3 * MAX_STEPS):
        prompt, account = int(2 ** rng.uniform(4, 13)), Account(f"{number:020x}", "tenant", None)
        account.final_delays = ()
        rank.add(number, account, now)
        rank.remove(number - BATCH, now)
        changes = [(number, prompt, 0, "prefill"), (number - 1, 1, 1000, "decode")]
        rank.begin_step(now, changes, None)
        rank.end_step(now := now + 0.01 + prompt * 2e-5, "free")
        if (number + 1) % MAX_STEPS == 0:
            row(f"after {number + 1:,} steps", f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB")
    tracemalloc.stop()
