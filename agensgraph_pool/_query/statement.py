"""What is known about a statement from its text."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec import Struct
from psycopg.abc import Buffer
from psycopg.adapt import PyFormat


class Kind(Enum):
    QUERY = auto()
    """SELECT, INSERT, UPDATE, DELETE, MERGE, WITH, VALUES, TABLE and Cypher: worth preparing."""
    BEGIN = auto()
    END = auto()
    """Ends the whole transaction."""
    LIGHT = auto()
    """Changes neither the schema nor a setting that outlives the transaction."""
    SETTING = auto()
    OTHER = auto()
    SCRIPT = auto()
    """Several statements, or COPY."""


class Command(NamedTuple):
    kind: Kind
    words: tuple[bytes, ...]
    """The first four, in lower case."""


class Placeholders(Struct, frozen=True):
    """How the caller's parameters become `$1`, `$2` and so on."""

    slots: tuple[tuple[Any, Callable[[Any], Any]], ...] = ()
    """For each, its index or name among the caller's, and its encoder."""
    oids: tuple[int, ...] = ()
    typed_by_value: tuple[int, ...] = ()
    """The slots whose encoder gives a type's oid with the bytes."""
    sql_formats: dict[int, PyFormat] = {}
    """The slots that stand in SQL, whose values and types are psycopg's to decide."""
    count: int | None = 0
    """How many parameters the caller must give, or None when they are named."""
    pattern_maps: tuple[int | str, ...] = ()
    """The parameters that are a pattern's property map, on whose keys the text depends."""


class Demand(NamedTuple):
    """What a parameter's value must be."""

    is_met: Callable[[Buffer | None], bool]
    reason: str


class Checks(NamedTuple):
    """What is looked at before a statement is sent. Parameters are given by their positions."""

    refusal: tuple[type[Exception], str] | None = None
    """Set when the statement is harmful whatever its parameters."""
    demands: tuple[tuple[int, Demand], ...] = ()
    read_as_json: tuple[int, ...] = ()
    """The parameters that the server would parse as JSON if they came with no type."""
    misread_strings: frozenset[bytes] = frozenset()
    """The Cypher strings that are wrong if psycopg wrote them for a value."""


class SentStatement(NamedTuple):
    """What `as_sent()` gives."""

    text: str
    """As the server gets it."""
    guards: tuple[str, ...]
    """The names of the guards that changed it."""


class Statement(Struct, frozen=True):
    text: bytes
    kind: Kind
    cypher: bool = False
    """Is or contains Cypher or graph DDL."""
    reads_only: bool = False
    """Plainly cannot write. False when in doubt."""
    writes: bool = False
    """Visibly writes."""
    session_state: bool = False
    """Visibly leaves something that outlives the transaction."""
    sets: bool = False
    """Visibly changes a setting or the role, if only for the transaction."""
    sets_limit: bool = False
    """May change `statement_timeout`."""
    placeholders: Placeholders = Placeholders()
    checks: Checks | None = None
    settings: tuple[bytes | int, ...] = ()
    """The names of the settings that it changes, or the positions of parameters that hold them."""
    guards: tuple[str, ...] = ()
    """The names of the guards that changed the text."""
    origin: Callable[[int], tuple[bytes, int]] | None = None
    """If the text has changed: gives it as it was written, and where an offset stood in that."""
    refused_read_only: bool = False
    """A Cypher write that this server would let through in a READ ONLY transaction."""
    calls: tuple[str, ...] = ()
    """The called functions and procedures that are not known to be pure."""
    commands: tuple[Command, ...] = ()
    """Empty for a QUERY."""
    merges: bool = False
    may_prepare: bool = True
    cursor_source: slice | None = None
    """The part of the text that a cursor must select from, when it cannot run it directly."""
    fits_cursor: bool = False

    @property
    def cursor_text(self) -> bytes | None:
        """The text to put after `DECLARE ... WITH HOLD FOR`, or None if no cursor can run it."""
        if not self.fits_cursor:
            return None
        if self.cursor_source is None:
            return self.text
        return b"SELECT * FROM (%b) AS _rows" % self.text[self.cursor_source]
