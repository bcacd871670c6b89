"""The processes that share one data set, as code without JAX sees them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Peers:
    """Process `index` of `count`, each of which holds a consecutive share of the rows.

    `gather(value)` returns every process's value, in order. All of them must call it together.
    """

    index: int
    count: int
    gather: Callable[[Any], list[Any]]

    def share(self, rows: int) -> slice:
        """This process's part of `rows` rows."""
        return slice(rows * self.index // self.count, rows * (self.index + 1) // self.count)

    def sum(self, value: Any) -> Any:
        first, *others = self.gather(value)
        return sum(others, first)


ALONE = Peers(0, 1, lambda value: [value])
