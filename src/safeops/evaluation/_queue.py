"""Rows that wait for a batch, under a token budget."""

from collections.abc import Callable, Collection, Iterable


class Queue:
    """A batch costs its dearest row's tokens, times its rows. A row that was taken and not finished waits again."""

    def __init__(self, rows: Iterable[int], cost: Callable[[int], int], budget: int) -> None:
        self.waiting, self.cost, self.budget = list(rows), cost, budget
        self._taken: dict[int, None] = {}
        self.batch: list[int] = []
        """Its rows, when it last grew."""

    def take(self, beside: Collection[int] = (), least_cost: int = 0) -> list[int]:
        """The next rows that fit in a batch with those `beside`. An empty batch always gets one.

        A batch that is under way grows by a third or not at all, since that takes a prefill and a copy of its cache.
        """
        cost, count = max([least_cost, *map(self.cost, beside)]), 0
        for row in self.waiting:
            cost = max(cost, self.cost(row))
            if (count or beside) and (len(beside) + count + 1) * cost > self.budget:
                break
            count += 1
        if count < len(self.waiting) and 3 * count < len(beside):
            return []
        rows, self.waiting = self.waiting[:count], self.waiting[count:]
        self._taken |= dict.fromkeys(rows)
        self.batch = [*beside, *rows]
        return rows

    def finish(self, rows: Iterable[int]) -> None:
        for row in rows:
            del self._taken[row]

    def put_back(self) -> None:
        self.waiting, self._taken = [*self._taken, *self.waiting], {}
