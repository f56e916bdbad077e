"""How a borrower's transaction is begun and ended on each kind of connection."""

from dataclasses import dataclass
from enum import Enum


class PoolMode(Enum):
    """How long a pooler in front of the server lets us keep one server connection."""

    SESSION = "session"
    TRANSACTION = "transaction"
    STATEMENT = "statement"


@dataclass(frozen=True, slots=True)
class Framing:
    wraps: bool
    """Whether a lone statement gets a transaction around it."""
    begin: bytes | None
    """What stands in for the borrower's BEGIN."""
    commit: tuple[bytes, ...]
    rollback: tuple[bytes, ...]


DIRECT = Framing(False, None, (b"COMMIT",), (b"ROLLBACK",))

# A COMMIT that fails frees the server connection before we can clean it, so constraints go first.
SHARED = Framing(True, None, (b"SET CONSTRAINTS ALL IMMEDIATE", b"COMMIT"), (b"ROLLBACK",))

# Inside one transaction of ours. Deferred constraints are checked at each would-be commit.
NESTED = Framing(
    True,
    b"SAVEPOINT agensgraph_pool",
    (
        b"SAVEPOINT agensgraph_pool_check",
        b"SET CONSTRAINTS ALL IMMEDIATE",
        b"ROLLBACK TO agensgraph_pool_check",
        b"RELEASE agensgraph_pool",
    ),
    (b"ROLLBACK TO agensgraph_pool", b"RELEASE agensgraph_pool"),
)
