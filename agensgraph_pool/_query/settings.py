"""The names of the settings that a statement visibly changes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from psycopg.abc import Buffer

from .effects import split_statements
from .statement import Statement
from .tokens import STRING, Tokens

UNKNOWN_SETTING = ""

_SPELLINGS = {
    b"time": [b"timezone"],
    b"schema": [b"search_path"],
    b"authorization": [b"session_authorization"],
    b"characteristics": [b"default_transaction_isolation", b"default_transaction_read_only"],
    b"transaction": [],
    b"constraints": [],
}


def settings_named(statement: Statement, values: Sequence[Buffer | None] | None) -> set[str]:
    """A name that only the server can work out is given as `UNKNOWN_SETTING`."""
    given = dict(enumerate(values or ()))
    names = (given.get(each) if isinstance(each, int) else each for each in _names(statement.text))
    return {bytes(name or b"").decode(errors="replace").lower() for name in names}


@lru_cache(maxsize=64)
def _names(text: bytes) -> tuple[bytes | int, ...]:
    """Each is a name, or the position of the parameter that holds one."""
    tokens = Tokens(text)
    commands = (start for start, _ in split_statements(tokens))
    by_command = [name for start in commands for name in _of_command(tokens, start)]
    return *by_command, *_of_calls(tokens)


def _of_command(tokens: Tokens, start: int) -> list[bytes]:
    if tokens[start] == b"do":
        return [b""]
    if tokens[start] not in (b"set", b"reset"):
        return []
    first = start + 1
    while tokens[first] in (b"local", b"session") and tokens[first + 1] != b".":
        first += 1
    last = first
    while tokens[last + 1] == b".":
        last += 2
    name = b".".join(tokens.name(n) for n in range(first, last + 1, 2))
    return _SPELLINGS.get(name, [name])


def _of_calls(tokens: Tokens) -> Iterator[bytes | int]:
    for index, word in enumerate(tokens.words):
        if word.strip(b'"') == b"set_config" and tokens[index + 1] == b"(":
            alone = tokens[index + 5 if tokens[index + 3] == b"::" else index + 3] == b","
            if alone and (position := tokens.parameter(index + 2)) is not None:
                yield position
            elif alone and tokens[index + 2] == STRING:
                yield tokens.source(index + 2).partition(b"'")[2][:-1]
            else:
                yield b""
