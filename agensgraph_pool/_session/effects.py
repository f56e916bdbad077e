"""What a statement that psycopg sends by itself may do to the transaction and the session."""

from itertools import pairwise
from typing import NamedTuple

from .._query import Kind, Statement

_ROLLBACKS = (b"rollback", b"abort")
_TAGS = {
    b"start": b"START TRANSACTION",
    b"end": b"COMMIT",
    b"abort": b"ROLLBACK",
    b"prepare": b"PREPARE TRANSACTION",
}


class TransactionEffects(NamedTuple):
    writes: bool = False
    commits: bool = False
    rolls_back: bool = False
    """Wholly, or to a savepoint."""
    ends: bool = False
    """Ends the whole transaction, one way or the other."""
    spoils_prepared: bool = False
    begins: bool = False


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
        begins=any(kind is Kind.BEGIN for _, kind in parts),
    )


def command_tag(statement: Statement) -> bytes:
    """What the server answers to a statement that begins or ends a transaction."""
    word = statement.commands[0].words[0]
    return _TAGS.get(word, word.upper())


def runs_query(statement: Statement) -> bool:
    """Whether the open transaction has taken its snapshot by the statement's end."""
    kinds = [kind for kind, _ in statement.commands] or [statement.kind]
    return kinds[-1] in (Kind.QUERY, Kind.SCRIPT) or (Kind.QUERY in kinds and Kind.END not in kinds)


def starts_with_commit(statement: Statement) -> bool:
    kind, words = statement.commands[0]
    return kind is Kind.END and words[0] not in _ROLLBACKS


def goes_on_after_rollback(statement: Statement) -> bool:
    words = [words[0] for kind, words in statement.commands if kind is not Kind.BEGIN]
    return any(a in _ROLLBACKS and b not in _ROLLBACKS for a, b in pairwise(words))
