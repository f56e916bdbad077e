"""What a statement that psycopg sends by itself may do to the transaction and the session."""

from typing import NamedTuple

from .._query import Kind, Statement

_ROLLBACKS = (b"rollback", b"abort")


class TransactionEffects(NamedTuple):
    writes: bool = False
    commits: bool = False
    rolls_back: bool = False
    """Wholly, or to a savepoint."""
    ends: bool = False
    """Ends the whole transaction, one way or the other."""
    spoils_prepared: bool = False


NO_STATEMENT = TransactionEffects()
COMMIT = TransactionEffects(commits=True, ends=True)
ROLLBACK = TransactionEffects(rolls_back=True, ends=True)


def effects_for(statement: Statement) -> TransactionEffects:
    if statement.kind is Kind.QUERY:
        return TransactionEffects(writes=not statement.reads_only)
    parts = [(words[0], kind) for kind, words in statement.commands]
    endings = [word for word, kind in parts if kind is Kind.END]
    return TransactionEffects(
        writes=not statement.reads_only,
        commits=any(word not in _ROLLBACKS for word in endings),
        rolls_back=any(word in _ROLLBACKS for word, _ in parts),
        ends=bool(endings),
        spoils_prepared=any(kind is Kind.OTHER for _, kind in parts),
    )
