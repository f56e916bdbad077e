"""The rewrite that turns a lost update into a serialization failure.

When SET or REMOVE is a query's first write and meets a concurrent update, the server overwrites
that update with values computed from the old row. Any later write raises 40001 instead, as do
MERGE and DELETE. So the query is given an earlier write: a copy of its own opening clauses and a
SET of the same variable, under `WHERE false`. The planner drops the copy, and it needs no
privilege that the query does not.
"""

from collections.abc import Iterator
from itertools import count

from ..errors import UnsafeStatement
from .cypher import PATH_FINDERS, Clause, Query, has_star
from .tokens import Edit, Tokens

# count(*) turns no rows into the one row that the query proper starts from.
_DEAD_WRITE = (
    b"%(head)b WITH %(target)b WHERE false SET %(target)b = {} "
    b"WITH %(target)b WHERE false WITH count(*) AS %(count)b "
)
_SEVERAL_WRITERS = (
    "a statement with several writing Cypher queries cannot be guarded against lost updates. "
    "Send them one by one in a transaction, or set guard_updates=False"
)
_OPAQUE_STAR = (
    "RETURN * after this MATCH cannot be guarded against lost updates. Name the variables to "
    "return, or set guard_updates=False"
)


def guard_edits(tokens: Tokens, queries: list[Query]) -> Iterator[Edit]:
    """The edits that guard one statement."""
    writers = [(query, write) for query in queries if (write := query.first_write)]
    for query, write in writers:
        if write.keyword not in (b"set", b"remove") or not (target := _target(tokens, write)):
            continue
        # The guard shifts a query's command ids, and with them what it sees of another's writes.
        if len(writers) > 1:
            raise UnsafeStatement(_SEVERAL_WRITERS)
        start = tokens.spans[query.start][0]
        head = tokens.text[start : tokens.spans[write.start][0]]
        parts = {b"head": head, b"target": target, b"count": _unused_name(tokens)}
        yield start, start, _DEAD_WRITE % parts
        if edit := _drop_guard_column(tokens, query):
            yield edit
        elif _returns_everything(tokens, query):
            raise UnsafeStatement(_OPAQUE_STAR)


def _unused_name(tokens: Tokens) -> bytes:
    taken = {word.strip(b'"') for word in tokens.words}
    names = (b"_update_guard%b" % (b"%d" % n if n else b"") for n in count())
    return next(name for name in names if name not in taken)


def _target(tokens: Tokens, clause: Clause) -> bytes | None:
    for index in range(clause.start + 1, clause.stop):
        if tokens.is_name(index) and tokens[index + 1] != b"(":
            return tokens.source(index)
    return None


def _returns_everything(tokens: Tokens, query: Query) -> bool:
    """Whether the guard's column would reach the result."""
    for clause in query.clauses:
        if clause.keyword in (b"with", b"return") and not has_star(tokens, clause):
            return False
    return any(clause.keyword == b"return" for clause in query.clauses)


def _drop_guard_column(tokens: Tokens, query: Query) -> Edit | None:
    """Follow the first clause with a WITH that lists its variables, as `*` would order them."""
    first, *rest = (clause for clause in query.clauses if clause.keyword != b"optional")
    if first.keyword == b"match":
        names = _pattern_variables(tokens, first)
    else:
        names = [tokens.source(first.stop - 1)]  # UNWIND and LOAD end with their variable
    if not names:
        return None
    position = tokens.spans[rest[0].stop if rest[0].keyword == b"where" else first.stop][0]
    return position, position, b" WITH %b " % b", ".join(names)


def _pattern_variables(tokens: Tokens, clause: Clause) -> list[bytes]:
    """In the server's order. None are given where it regroups the paths or searches for one."""
    names: dict[bytes, bytes] = {}
    group_of: dict[bytes, int] = {}
    group = 0
    for start, stop in tokens.split(clause.start + 1, clause.stop):
        level = list(tokens.level(start, stop))
        variables = [n + 1 for n in level if tokens[n] in (b"(", b"[") and tokens.is_name(n + 1)]
        nodes = [tokens.name(n) for n in variables if tokens[n - 1] == b"("]
        joined = {group_of[node] for node in nodes if node in group_of}
        if joined - {group} or any(tokens[n] in PATH_FINDERS for n in level):
            return []
        group += not joined
        group_of.update(dict.fromkeys(nodes, group))
        for index in [*variables, start] if tokens[start + 1] == b"=" else variables:
            names.setdefault(tokens.name(index), tokens.source(index))
    return list(names.values())
