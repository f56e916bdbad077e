"""The line and the caret of an error, in the text as its author wrote it."""

import re
from unicodedata import east_asian_width

from .draft import Draft
from .placeholders import offset_before_marking
from .statement import Statement
from .tokens import Tokens, slash_comment_hint
from .tree import Tree

_BEFORE, _WIDTH = 50, 70
"""How many characters of a line are shown before the caret, and in all."""
_LIBPQ_LINE = re.compile(r"^LINE \d+: (?:\.\.\.)?(.*?)(?:\.\.\.)?\n *\^$", re.MULTILINE)
_LITERAL = re.compile(rb"'|\.?\d")


def move_caret(error: Exception, statement: Statement, sent: bytes | None = None) -> None:
    """libpq quotes the text that was sent: have the server's error quote the one that was written.

    `sent` is for a cursor's DECLARE, which holds the statement's text.
    """
    position = getattr(getattr(error, "diag", None), "statement_position", None)
    if not (position and statement.origin and (line := _LIBPQ_LINE.search(message := str(error)))):
        return
    text = (sent or statement.text).decode(errors="surrogateescape")
    if line[1] not in text.replace("\t", " "):  # It is about another statement of a pipeline.
        return
    offset = len(text[: int(position) - 1].encode(errors="surrogateescape"))
    if sent:
        source = statement.cursor_source or slice(0, None)
        offset = max(0, offset - sent.rindex(statement.text[source])) + source.start
    written, offset = statement.origin(offset)
    shown = _line_and_caret(written[:offset], written[offset:])
    error.args = (message[: line.start()] + shown + message[line.end() :],)


def describe_unreadable(draft: Draft, tree: Tree) -> str:
    """Why Cypher that the parser cannot read was refused, and where the parser stopped."""
    tokens, written = draft.tokens, draft.written
    at_end = tree.problem_at >= len(tokens.spans)
    offset = tokens.spans[-1][1] if at_end else tokens.spans[tree.problem_at][0]
    offset = offset_as_written(draft, offset)
    halves = (
        Tokens(half, tokens.standard_strings) for half in (written[:offset], written[offset:])
    )
    return (
        f"this Cypher cannot be read, and likely has a syntax error: {tree.problem}. It was not "
        f"sent, because it could not be checked for the server's faults{slash_comment_hint(tokens)}"
        f"\n{_line_and_caret(*map(_without_literals, halves))}"
    )


def offset_as_written(draft: Draft, offset: int) -> int:
    """The tokens have `$1` for each of psycopg's placeholders."""
    is_marked = draft.written != draft.tokens.text
    return offset_before_marking(draft.written, offset) if is_marked else offset


def _without_literals(tokens: Tokens) -> bytes:
    """Client-side binding and sql.Literal put values in the text, and our errors show none."""
    shown, position = bytearray(), 0
    for index, (start, stop) in enumerate(tokens.spans):
        source = tokens.source(index)
        shown += re.sub(rb"\S", b" ", tokens.text[position:start])  # Comments too.
        shown += b"?" + b"\n" * source.count(b"\n") if _LITERAL.match(tokens[index]) else source
        position = stop
    return bytes(shown) + re.sub(rb"\S", b" ", tokens.text[position:])


def _line_and_caret(before: bytes, after: bytes) -> str:
    """In the form that libpq gives them."""
    lines = re.split(r"\r\n?|\n", before.decode(errors="replace"))
    left, right = lines[-1], re.split(r"[\r\n]", after.decode(errors="replace"), maxsplit=1)[0]
    if len(left) + len(right) > _WIDTH:
        left = left if len(left) <= _BEFORE else "..." + left[-_BEFORE:]
        room = _WIDTH - len(left)
        right = right if len(right) <= room else right[:room] + "..."
    left = f"LINE {len(lines)}: {left}"
    columns = sum(2 if east_asian_width(character) in "WF" else 1 for character in left)
    return f"{left}{right}\n{' ' * columns}^".replace("\t", " ")
