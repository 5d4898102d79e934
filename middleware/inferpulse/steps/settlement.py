"""Brings each account's delays up to date, and makes them final once its request has ended."""

import math

from inferpulse.requests.costs import Delay
from inferpulse.requests.record import Record
from inferpulse.steps.account import Account, Member
from inferpulse.steps.accounts import Accounts, account_of
from inferpulse.steps.delays import DelayFinder, Evidence, may_have_delays
from inferpulse.steps.ranks import Ranks
from inferpulse.steps.tally import Tally

# An open account is added to this often, so that no loss is forgotten before it is counted.
TALLY_EVERY_S = 1.0
# A request that arrives this long after a log was lost is taken to have no log.
_LONG_LOST_S = 15.0


class Settlement:
    def __init__(self, accounts: Accounts, ranks: Ranks) -> None:
        self._accounts = accounts
        self._ranks = ranks

    def open_account(self, record: Record) -> Account | None:
        """`None` if it is in no step log, and waits for none."""
        account = account_of(record)
        if account is None and record.engine.queued_at < math.inf and self._can_be_placed(record):
            return self._accounts.of_record(record)
        return account

    def tally_all(self, evidence: Evidence, older_than: float) -> None:
        """Adds what is certain to each open account that was last added to before that time."""
        logs = [log for rank in self._ranks.all() for log in rank.losses]
        last_loss = max(log.last_end for log in (*logs, evidence.loop_lag))
        for account in list(self._accounts.open.values()):
            record, since = account.record, account.tallied_until
            if record is None and is_fully_logged(account):
                self.close(account, evidence)
            elif since < older_than and (
                since < last_loss or (record and record.response.slow_sends)
            ):
                self._tally(account, evidence, self._certain_until(account, evidence))

    def delays_so_far(self, record: Record, evidence: Evidence) -> tuple[Delay, ...]:
        """Of a request whose delays are not final. Nothing is kept."""
        account, end = self.open_account(record), _end_of(record, evidence)
        if account is None:
            if record.outcome is not None and not may_have_delays(record, evidence):
                return ()
            tally, start, members = Tally(), record.received_at, []
        else:
            tally, start = account.tally.copy(), max(account.tallied_until, record.received_at)
            members = self._members(account)
        DelayFinder(evidence, tally, start, end, blames=False).find(record, account, members)
        return tally.to_delays(record.received_at)

    def close(self, account: Account, evidence: Evidence) -> tuple[Delay, ...]:
        """Later steps are still charged to it."""
        record = account.record
        self._tally(account, evidence, _end_of(record, evidence))
        account.final_delays = account.tally.to_delays(record.received_at if record else 0)
        for member in account.members:
            if not member.rank.announces:  # such an engine never says that it has dropped one
                member.rank.remove(member.key, member.rank.logged_until)
        account.record, account.members, account.tally = None, [], Tally()
        del self._accounts.open[account.request_id or ""]
        return account.final_delays

    def _tally(self, account: Account, evidence: Evidence, until: float) -> None:
        record, start = account.record, account.tallied_until
        start = start if record is None else max(start, record.received_at)
        finder = DelayFinder(evidence, account.tally, start, until, blames=True)
        finder.find(record, account, self._members(account))
        account.tallied_until = max(account.tallied_until, until)

    def _certain_until(self, account: Account, evidence: Evidence) -> float:
        """Every report about the time before this has arrived."""
        if not (members := self._members(account)):
            return -math.inf
        logged = (m.rank.logged_until for m in members if m.removed_at == math.inf)
        late = evidence.loop_late_since or math.inf
        return min(_end_of(account.record, evidence), late, *logged)

    def _members(self, account: Account) -> list[Member]:
        """An engine says nothing of a request until it has a moment to. If there is only one,
        the request is known to wait for it."""
        record = account.record
        if account.members or record is None or not self._can_be_placed(record):
            return account.members
        (rank,) = self._ranks.all()
        member = Member(None, account, rank, record.engine.queued_at)
        if not rank.announces and record.first_token_at is not None:
            member.removed_at = record.first_token_at
        return [member]

    def _can_be_placed(self, record: Record) -> bool:
        if len(ranks := self._ranks.all()) != 1:
            return False
        lost_since = ranks[0].lost_since
        return lost_since is None or record.received_at < lost_since + _LONG_LOST_S


def is_fully_logged(account: Account) -> bool:
    """Whether each engine has dropped its sequences, or will never say so."""
    return account.is_logged and all(
        member.removed_at < math.inf or not member.rank.announces for member in account.members
    )


def _end_of(record: Record | None, evidence: Evidence) -> float:
    return evidence.now if record is None or record.ended_at is None else record.ended_at
