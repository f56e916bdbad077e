"""A borrow's `deadline`, `graph` and `settings`, as SQLAlchemy's execution options give them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from agensgraph_pool import Deadline

NAMES = frozenset(("deadline", "graph", "settings"))


class BorrowOptions(NamedTuple):
    """None inherits, from the scope or else from the pool."""

    deadline: Deadline | float | str | None = None
    graph: str | None = None
    settings: Mapping[str, object] | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "BorrowOptions":
        return cls(options.get("deadline"), options.get("graph"), options.get("settings"))

    def budget(self, spent: float = 0.0) -> Deadline | None:
        if self.deadline is None or isinstance(self.deadline, Deadline):
            return self.deadline
        budget = Deadline(self.deadline)
        if spent:
            budget.extend(-spent)
        return budget
