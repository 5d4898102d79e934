"""Brings each account's delays up to date, and makes them final once its request has ended."""

import math

from inferpulse.companion.analysis.requests.costs import Delay
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.steps.account import Account, EngineSequence
from inferpulse.companion.analysis.steps.accounts import Accounts, account_of
from inferpulse.companion.analysis.steps.delays import DelayFinder, DelayInputs, may_have_delays
from inferpulse.companion.analysis.steps.ranks import Ranks
from inferpulse.companion.analysis.steps.tally import Tally

# An open account is added to this often, so that no loss is forgotten before it is counted.
TALLY_EVERY_S = 1.0
# A request that arrives this long after a log was lost is taken to have no log.
_LONG_LOST_S = 15.0


class DelayFinalizer:
    def __init__(self, accounts: Accounts, ranks: Ranks) -> None:
        self._accounts = accounts
        self._ranks = ranks

    def open_account(self, record: Record) -> Account | None:
        """`None` if it is in no step log, and waits for none."""
        account = account_of(record)
        if account is None and record.engine.queued_at < math.inf and self._can_be_placed(record):
            return self._accounts.of_record(record)
        return account

    def tally_all(self, inputs: DelayInputs, older_than: float) -> None:
        """Adds what is certain to each open account that was last added to before that time."""
        logs = [log for rank in self._ranks.all() for log in rank.losses]
        logs += (loop.log for loop in inputs.loops.values())
        last_loss = max((log.last_end for log in logs), default=-math.inf)
        for account in list(self._accounts.open.values()):
            record, since = account.record, account.tallied_until
            if record and since < older_than and (since < last_loss or record.response.slow_sends):
                self._tally(account, record, inputs, self._certain_until(account, record, inputs))

    def delays_so_far(self, record: Record, inputs: DelayInputs) -> tuple[Delay, ...]:
        """Of a request whose delays are not final. Nothing is kept."""
        account, end = self.open_account(record), _end_of(record, inputs)
        if account is None:
            if record.ended_at is not None and not may_have_delays(record, inputs):
                return ()
            tally, start, sequences = Tally(), record.received_at, []
        else:
            tally, start = account.tally.copy(), max(account.tallied_until, record.received_at)
            sequences = self._sequences(account)
        DelayFinder(inputs, tally, start, end, blames=False).find(record, account, sequences)
        return tally.to_delays(record.received_at)

    def close(self, account: Account, record: Record, inputs: DelayInputs) -> tuple[Delay, ...]:
        """Later steps are still charged to it."""
        self._tally(account, record, inputs, _end_of(record, inputs))
        account.final_delays = account.tally.to_delays(record.received_at)
        for sequence in account.sequences:
            if not sequence.rank.reports_step_start:  # it never says that it has dropped one
                sequence.rank.remove(sequence.key, sequence.rank.logged_until)
        account.record, account.sequences, account.tally = None, [], Tally()
        del self._accounts.open[account.request_id or ""]
        return account.final_delays

    def _tally(self, account: Account, record: Record, inputs: DelayInputs, until: float) -> None:
        start = max(account.tallied_until, record.received_at)
        finder = DelayFinder(inputs, account.tally, start, until, blames=True)
        finder.find(record, account, self._sequences(account))
        account.tallied_until = max(account.tallied_until, until)

    def _certain_until(self, account: Account, record: Record, inputs: DelayInputs) -> float:
        """Every report about the time before this has arrived."""
        if not (sequences := self._sequences(account)):
            return -math.inf
        logged = (m.rank.logged_until for m in sequences if m.removed_at == math.inf)
        late = inputs.loop_of(record).late_since or math.inf
        return min(_end_of(record, inputs), late, *logged)

    def _sequences(self, account: Account) -> list[EngineSequence]:
        """An engine says nothing of a request until it has a moment to. If there is only one,
        the request is known to wait for it."""
        record = account.record
        if account.sequences or record is None or not self._can_be_placed(record):
            return account.sequences
        (rank,) = self._ranks.of_engine(record.context.engine_id)
        sequence = EngineSequence(None, account, rank, record.engine.queued_at)
        if not rank.reports_step_start and record.first_token_at is not None:
            sequence.removed_at = record.first_token_at
        return [sequence]

    def _can_be_placed(self, record: Record) -> bool:
        if len(ranks := self._ranks.of_engine(record.context.engine_id)) != 1:
            return False
        lost_since = ranks[0].lost_since
        return lost_since is None or record.received_at < lost_since + _LONG_LOST_S


def is_fully_logged(account: Account) -> bool:
    """Whether each engine has dropped its sequences, or will never say so."""
    return account.is_logged and all(
        sequence.removed_at < math.inf or not sequence.rank.reports_step_start
        for sequence in account.sequences
    )


def _end_of(record: Record, inputs: DelayInputs) -> float:
    return inputs.now if record.ended_at is None else record.ended_at
