"""Opens an account for each request that a step log names, and charges its GPU time to it."""

from inferpulse.requests.record import Record
from inferpulse.steps.account import Account, EngineSequence
from inferpulse.steps.energy import EnergyShares
from inferpulse.steps.log import PeerRequest
from inferpulse.steps.usage import UsageTable


class Accounts:
    def __init__(self, usage: UsageTable, energy: EnergyShares) -> None:
        # By request id: those whose delays are not yet final.
        self.open: dict[str, Account] = {}
        self._usage = usage
        self._energy = energy
        self._untracked: Account | None = None

    def of_record(self, record: Record | None) -> Account:
        """`None` is any request that nobody tracks."""
        if record is None:
            usage = self._usage.row(None, trusted=True)
            self._untracked = self._untracked or Account(None, None, usage)
            return self._untracked
        if (account := account_of(record)) is None:
            usage = self._usage.row(record.tenant, trusted=True)
            account = self.open[record.id] = Account(record.id, record.tenant, usage, record)
            record.set_account(account)
        return account

    def of_peer(self, peer: PeerRequest) -> Account:
        if peer.id is None:
            return Account(None, peer.tenant, None)
        if (account := self.open.get(peer.id)) is None:
            account = self.open[peer.id] = Account(peer.id, peer.tenant, None)
        return account

    def charge(self, sequence: EngineSequence) -> None:
        """With its share of the steps since it was last charged."""
        rank, account = sequence.rank, sequence.account
        rank.batch.update_share(sequence)
        seconds, sequence.seconds = sequence.seconds, 0.0
        if seconds <= 0:
            return
        account.gpu_seconds += seconds
        if (usage := account.usage) is not None:
            usage.gpu_seconds = (usage.gpu_seconds or 0) + seconds
        self._energy.charge(account, sequence.charged_until, rank.logged_until, seconds)
        sequence.charged_until = rank.logged_until


def account_of(record: Record) -> Account | None:
    return record.account if isinstance(record.account, Account) else None
