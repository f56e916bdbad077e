"""The names of the settings that a statement visibly changes."""

from collections.abc import Iterator, Sequence

from psycopg.abc import Buffer

from .effects import Effects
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
    names = (given.get(each) if isinstance(each, int) else each for each in statement.settings)
    return {bytes(name or b"").lower().decode(errors="replace") for name in names}


def settings_in(tokens: Tokens, commands: list[Effects]) -> Iterator[bytes | int]:
    """Each is a name, or the index of the token of the parameter that holds one."""
    for command in commands:
        yield from _of_command(tokens, command.start)
        for name in command.calls if command.sets else ():
            if tokens.name(name) == b"set_config":
                yield _of_call(tokens, name + 2)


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


def _of_call(tokens: Tokens, first: int) -> bytes | int:
    if tokens[first + 3 if tokens[first + 1] == b"::" else first + 1] != b",":
        return b""
    if tokens.is_parameter(first):
        return first
    return tokens.source(first).partition(b"'")[2][:-1] if tokens[first] == STRING else b""
