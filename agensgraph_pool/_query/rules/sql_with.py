"""The rule for a Cypher write in SQL's WITH.

Unlike SQL's own writes, it runs only as far as its rows are read.
"""

from collections.abc import Iterator
from itertools import pairwise, takewhile

from ...errors import UnsafeStatement
from ..draft import Draft
from ..tokens import Tokens, word_set

_MAY_STOP_EARLY = word_set("where having limit fetch join union intersect except )")
_MAY_FOLLOW = word_set("order group on returning")


def refuse_unread_writes(draft: Draft) -> None:
    tokens = draft.tokens
    for opener, stop in _writes_in_with(draft):
        rest = [*tokens.level(tokens.partners[opener] + 1, stop)]
        if not _reads_whole(tokens, _name_before(tokens, opener), rest):
            raise UnsafeStatement(
                "a Cypher write in SQL's WITH runs only as far as its rows are read. Make it the "
                "last query of the WITH, and read all of it: "
                "`[INSERT INTO ...] SELECT ... FROM name`"
            )


def _writes_in_with(draft: Draft) -> Iterator[tuple[int, int]]:
    """The parenthesis that opens each, and the end of its command."""
    tokens = draft.tokens
    for command in draft.commands:
        try:
            first_with = tokens.words.index(b"with", command.start, command.stop)
        except ValueError:
            continue
        for query in command.tree.roots:
            opener = query.clauses[0].start - 1
            if query.first_write and tokens[opener] == b"(" and first_with < opener:
                while tokens[opener - 1] == b"(":
                    opener -= 1
                yield opener, command.stop


def _name_before(tokens: Tokens, opener: int) -> bytes:
    index = opener - 1
    while tokens[index] in (b"as", b"not", b"materialized"):
        index -= 1
    if tokens[index] == b")":  # The names of its columns.
        index = tokens.partners.get(index, 0) - 1
    return tokens.name(index)


def _reads_whole(tokens: Tokens, name: bytes, indexes: list[int]) -> bool:
    """Whether these tokens are one plain SELECT or TABLE of `name`, perhaps in an INSERT."""
    words = [tokens[index] for index in indexes]
    if (b"on", b"conflict") in (pairs := [*pairwise(words)]) and words[0] == b"insert":
        del words[pairs.index((b"on", b"conflict")) :]
    sources = [place + 1 for place, word in enumerate(words[:-1]) if word in (b"from", b"table")]
    if len(sources) != 1 or tokens.name(indexes[sources[0]]) != name:
        return False
    if words[0] not in (b"insert", b"select", b"table") or not _MAY_STOP_EARLY.isdisjoint(words):
        return False
    after = [word for word in words[sources[0] + 1 :] if word != b"as"]
    alias = [*takewhile(lambda word: word not in _MAY_FOLLOW, after)]
    return len(alias) < 2 and alias != [b"("]
