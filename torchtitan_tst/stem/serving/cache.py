"""Decide which rows a cache of a fixed size holds. The rows themselves live in `serving`."""

import heapq
from collections import Counter, OrderedDict
from typing import Literal

Policy = Literal["lfu", "lru"]


class LeastRecentlyUsed:
    """A cache policy that, when the cache is full, evicts the row that has gone unused the longest."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.slots: OrderedDict[int, int] = OrderedDict()

    def find(self, row: int) -> int | None:
        """The row's slot, if it has one. Counts as a use."""
        if row in self.slots:
            self.slots.move_to_end(row)
        return self.slots.get(row)

    def admit(self, row: int) -> int | None:
        """A slot for a row that has none, or None if it is not worth one."""
        if not self.capacity:
            return None
        full = len(self.slots) == self.capacity
        self.slots[row] = self.slots.popitem(last=False)[1] if full else len(self.slots)
        return self.slots[row]


class LeastFrequentlyUsed:
    """Uses are counted for rows outside the cache too, so a row seen once never pushes out a common one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.slots: dict[int, int] = {}
        self.uses: Counter[int] = Counter()
        self.heap: list[tuple[int, int]] = []  # a count here may lag, and is brought up to date at the top

    def find(self, row: int) -> int | None:
        """The row's slot, if it has one. Counts as a use either way."""
        self.uses[row] += 1
        return self.slots.get(row)

    def admit(self, row: int) -> int | None:
        """A slot for a row that has none, or None if the cache is full of rows that are used more often."""
        heap, uses = self.heap, self.uses
        if len(self.slots) < self.capacity:
            self.slots[row] = len(self.slots)
            heapq.heappush(heap, (uses[row], row))
            return self.slots[row]
        while heap and heap[0][0] != uses[rarest := heap[0][1]]:
            heapq.heapreplace(heap, (uses[rarest], rarest))
        if not heap or heap[0][0] > uses[row]:
            return None
        self.slots[row] = self.slots.pop(heapq.heapreplace(heap, (uses[row], row))[1])
        return self.slots[row]


POLICIES: dict[Policy, type[LeastFrequentlyUsed | LeastRecentlyUsed]] = {
    "lfu": LeastFrequentlyUsed,
    "lru": LeastRecentlyUsed,
}
