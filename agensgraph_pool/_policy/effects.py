"""What a statement that psycopg sends by itself may do to the transaction and the session."""

from typing import NamedTuple

from .._values import Kind, Statement
from .._values.effects import effects_of, split_statements
from .._values.tokens import Tokens

_ROLLBACKS = (b"rollback", b"abort")


class Effects(NamedTuple):
    writes: bool = False
    commits: bool = False
    rolls_back: bool = False
    """Wholly, or to a savepoint."""
    ends: bool = False
    """Ends the whole transaction, one way or the other."""
    spoils_prepared: bool = False


NO_STATEMENT = Effects(rolls_back=True)
COMMIT = Effects(commits=True, ends=True)
UNSEEN = Effects(writes=True, commits=True, rolls_back=True, spoils_prepared=True)


def effects_for(statement: Statement) -> Effects:
    if statement.kind is Kind.QUERY:
        return Effects(writes=not statement.reads_only)
    tokens = Tokens(statement.text)
    parts = [(tokens[a], effects_of(tokens, a, b).kind) for a, b in split_statements(tokens)]
    endings = [word for word, kind in parts if kind is Kind.END]
    return Effects(
        writes=not statement.reads_only,
        commits=any(word not in _ROLLBACKS for word in endings),
        rolls_back=any(word in _ROLLBACKS for word, _ in parts),
        ends=bool(endings),
        spoils_prepared=any(kind is Kind.OTHER for _, kind in parts),
    )
