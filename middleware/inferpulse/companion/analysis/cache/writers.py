"""Which tenant has written most to a cache since some time."""

from array import array
from bisect import bisect_left


class Writers:
    def __init__(self) -> None:
        # It stands for the time.
        self.writes = 0
        self._kept = 0
        # The latest writer last: the number of each of its writes, and its tokens before each.
        # The second array ends with its total.
        self._by_tenant: dict[str | None, tuple[array[int], array[int]]] = {}

    def __len__(self) -> int:
        return self._kept

    def add(self, tenant: str | None, tokens: int) -> None:
        if tokens > 0:
            numbers, totals = self._by_tenant.pop(tenant, (array("q"), array("q", [0])))
            self._by_tenant[tenant] = numbers, totals
            numbers.append(self.writes)
            totals.append(totals[-1] + tokens)
            self.writes += 1
            self._kept += 1

    def most_since(self, writes: int) -> str | None:
        most, writer = 0, None
        for tenant, (numbers, totals) in reversed(self._by_tenant.items()):
            if numbers[-1] < writes:
                break
            if (tokens := totals[-1] - totals[bisect_left(numbers, writes)]) > most:
                most, writer = tokens, tenant
        return writer

    def forget_before(self, writes: int) -> None:
        for tenant, (numbers, totals) in list(self._by_tenant.items()):
            count = bisect_left(numbers, writes)
            del numbers[:count], totals[:count]
            self._kept -= count
            if not numbers:
                del self._by_tenant[tenant]
