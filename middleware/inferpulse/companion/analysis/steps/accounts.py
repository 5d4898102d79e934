"""Opens an account for each request that a step log names, and charges its GPU time to it."""

from typing import Any

from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.steps.account import Account, EngineSequence
from inferpulse.companion.analysis.steps.energy import EnergyShares
from inferpulse.companion.analysis.steps.tally import Tally
from inferpulse.companion.analysis.steps.usage import UsageTable


class Accounts:
    def __init__(self, usage: UsageTable, energy: EnergyShares) -> None:
        # By request id: those whose delays are not yet final.
        self.open: dict[str, Account] = {}
        self._usage = usage
        self._energy = energy
        self.untracked: Account | None = None

    def __getstate__(self) -> tuple[dict[str, Any], list[tuple[Account, Tally]]]:
        """A tally names other accounts, which have tallies: a chain too long for `pickle`. So an
        account is pickled without its tally, and the tallies follow."""
        return vars(self), [(account, account.tally) for account in self.open.values()]

    def __setstate__(self, state: tuple[dict[str, Any], list[tuple[Account, Tally]]]) -> None:
        vars(self).update(state[0])
        for account, tally in state[1]:
            account.tally = tally

    def of_record(self, record: Record | None) -> Account:
        """`None` is any request that nobody tracks."""
        if record is None:
            usage = self._usage.row(None, trusted=True)
            self.untracked = self.untracked or Account(None, None, usage)
            return self.untracked
        if (account := account_of(record)) is None:
            usage = self._usage.row(record.tenant, trusted=True)
            account = self.open[record.id] = Account(record.id, record.tenant, usage, record)
            record.set_account(account)
        return account

    def charge(self, sequence: EngineSequence) -> None:
        """With its share of the steps since it was last charged."""
        rank, account = sequence.rank, sequence.account
        rank.batch.update_share(sequence)
        seconds, sequence.seconds = sequence.seconds, 0.0
        if seconds <= 0:
            return
        account.gpu_seconds += seconds
        account.usage.gpu_seconds = (account.usage.gpu_seconds or 0) + seconds
        self._energy.charge(account, sequence.charged_until, rank.logged_until, seconds)
        sequence.charged_until = rank.logged_until


def account_of(record: Record) -> Account | None:
    return record.account if isinstance(record.account, Account) else None
