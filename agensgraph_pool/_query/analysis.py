"""From a statement's text to what is known about it, and to the text that is sent."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, islice

from msgspec.structs import replace
from psycopg import ProgrammingError

from ..errors import ParameterError, UnsafeStatement
from .carets import describe_unreadable, offset_as_written
from .draft import Draft
from .effects import Effects, commands_in
from .literals import misread_strings
from .parameters import MapKeys, Parameters, check_cursor_parameters
from .parser import is_cypher
from .placeholders import locate, mark, named_uses
from .server_faults import (
    ARROW_COMMENT,
    GUARDS,
    NO_PARAMETER_AFTER_IN,
    WRITES_WHEN_READ_ONLY,
    Version,
)
from .settings import settings_in
from .statement import Checks, Command, Kind, Statement
from .tokens import Tokens
from .tree import Query

MAX_CYPHER_BYTES = 2**20

_SKIM_FROM = 2**15
_DOLLAR_NAME = re.compile(rb"\$[A-Za-z_\x80-\xff]")
_TOO_LONG = (
    f"a text with Cypher in it can be at most {MAX_CYPHER_BYTES >> 20} MiB. Pass the data to "
    "execute_query() as a parameter, as in `UNWIND %s AS row`, or send a script in parts"
)
_LEADING_WITH = (
    "a Cypher query cannot begin with WITH on this server, which reads it as SQL. "
    "For `WITH x AS name`, write `UNWIND [x] AS name`"
)
_AFTER_WITH = (b"return", b"match", b"unwind", b"create", b"merge")
_AFTER_SQL_AS = (b"(", b"not", b"materialized")
_ROW_CHOICES = (b"order", b"skip", b"offset", b"limit")

_Positions = Callable[[int], int | None]
"""From the index of a parameter's token to the position of its value."""


@dataclass(frozen=True, slots=True)
class Analyser:
    """Reads statements as one kind of server does."""

    version: Version | None
    """Of AgensGraph. None is plain PostgreSQL."""
    guards: tuple[str, ...]
    standard_strings: bool

    def for_execute_query(self, query: object, has_params: bool, keys: MapKeys) -> Statement:
        if not isinstance(query, str):
            raise TypeError(f"the query must be a str, not {type(query).__name__}")
        if "\0" in query:
            raise ProgrammingError(
                "the query contains a NUL character, where the server would end it"
            )
        return _with_origin(partial(self._bound, query.encode(), has_params, keys))[0]

    def for_cursor(self, sql: bytes) -> tuple[Statement, Draft]:
        return _with_origin(partial(self._unbound, sql))

    def _bound(self, written: bytes, has_params: bool, keys: MapKeys) -> tuple[Statement, Draft]:
        """For a text whose parameters the pool encodes."""
        uses, count = {}, None
        if self.version and _DOLLAR_NAME.search(written):
            uses = named_uses((draft := self._read(written, written, binds=True)).tokens)
        if not uses:
            text, marked = mark(written) if has_params else (written, {})
            uses = locate((draft := self._read(text, written, binds=True)).tokens, marked)
            count = None if any(type(use.key) is str for use in marked.values()) else len(marked)
        if self.version and _begins_with_cypher_with(draft.tokens):
            raise ProgrammingError(_LEADING_WITH)
        parameters = Parameters(draft, uses, keys, NO_PARAMETER_AFTER_IN in self.guards)
        statement = self._finish(draft, parameters.positions.get)
        return replace(statement, placeholders=parameters.placeholders(count)), draft

    def _unbound(self, sql: bytes) -> tuple[Statement, Draft]:
        """For a text whose parameters a cursor has encoded."""
        draft = self._read(sql, sql, binds=False)
        as_json = {draft.tokens.parameter(index) for index in check_cursor_parameters(draft)}
        statement = self._finish(draft, draft.tokens.parameter)
        checks = statement.checks
        if positions := sorted(each for each in as_json if each is not None and each >= 0):
            checks = (checks or Checks())._replace(read_as_json=tuple(positions))
        return replace(statement, checks=checks), draft

    def _read(self, text: bytes, written: bytes, binds: bool) -> Draft:
        has_cypher, strings = self.version is not None, self.standard_strings
        if len(text) > _SKIM_FROM and not is_cypher(Tokens(text[:4096], strings), 0):
            commands = commands_in(tokens := Tokens(text, strings, skim=True), has_cypher)
            if not any(command.cypher for command in commands):
                return Draft(tokens, commands, binds, written)
        if has_cypher and len(text) > MAX_CYPHER_BYTES:
            raise UnsafeStatement(_TOO_LONG)
        tokens = Tokens(text, strings)
        return Draft(tokens, commands_in(tokens, has_cypher), binds, written)

    def _finish(self, draft: Draft, position_of: _Positions) -> Statement:
        """Apply the rules, and describe the result."""
        try:
            if any(command.cypher for command in draft.commands):
                self._apply_rules(draft)
            text, checks = draft.edits.apply(), _checks(draft, position_of)
        except (ParameterError, UnsafeStatement) as error:
            text, checks = draft.tokens.text, Checks(refusal=(type(error), str(error)))
        tokens, commands = draft.tokens, draft.commands
        if not commands:
            return Statement(text, Kind.OTHER, reads_only=True)
        kind = commands[0].kind if len(commands) == 1 else Kind.SCRIPT
        names = (tokens.name(index) for command in commands for index in command.calls)
        return Statement(
            text,
            kind,
            guards=tuple(draft.guards),
            cypher=any(command.cypher for command in commands),
            reads_only=all(command.reads_only for command in commands),
            writes=any(command.writes for command in commands),
            session_state=any(command.session_state for command in commands),
            sets=any(command.sets for command in commands),
            sets_limit=any(command.sets_limit for command in commands),
            checks=checks,
            settings=_settings(draft, position_of),
            refused_read_only=WRITES_WHEN_READ_ONLY in self.guards
            and any(command.writes_graph for command in commands),
            calls=tuple(name.decode(errors="replace") for name in dict.fromkeys(names)),
            commands=() if kind is Kind.QUERY else tuple(_command(tokens, c) for c in commands),
            merges=_merges(draft),
            may_prepare=draft.may_prepare,
            fits_cursor=kind is Kind.QUERY and self._fits_cursor(tokens, commands[0]),
            cursor_source=_cursor_source(tokens, commands[0]),
        )

    def _apply_rules(self, draft: Draft) -> None:
        words = {word.strip(b'"') for word in draft.tokens.words}
        problem = next((command.tree for command in draft.commands if command.tree.problem), None)
        for name in self.guards:
            triggers, rule, *_ = guard = GUARDS[name]
            needs_a_trigger = triggers and (problem or not guard.reads_all)
            if rule is None or (needs_a_trigger and triggers.isdisjoint(words)):
                continue
            if problem is None or name == ARROW_COMMENT:
                with draft.guard(name):
                    rule(draft)
            elif triggers:
                raise UnsafeStatement(describe_unreadable(draft, problem))

    def _fits_cursor(self, tokens: Tokens, command: Effects) -> bool:
        if command.writes or command.locks_rows:
            return False
        is_sql = not is_cypher(tokens, command.start)
        return is_sql or all(map(self._fits_subquery, command.tree.roots))

    def _fits_subquery(self, query: Query) -> bool:
        keywords = [clause.keyword for clause in query.clauses]
        if query.upstream or not {b"filter", b"yield", b"finish"}.isdisjoint(keywords):
            return False
        while keywords and keywords[-1] in _ROW_CHOICES:
            keywords.pop()
        # From 2.18 these are clauses of their own, which a subquery takes only at its end.
        return (self.version or (0, 0)) < (2, 18) or set(_ROW_CHOICES).isdisjoint(keywords)


def _with_origin(analyse: Callable[[], tuple[Statement, Draft]]) -> tuple[Statement, Draft]:
    def origin(offset: int) -> tuple[bytes, int]:
        """Makes the edits again: they are too large to keep for an error that may not come."""
        again = analyse()[1]
        return again.written, offset_as_written(again, again.edits.origin(offset))

    statement, draft = analyse()
    return replace(statement, origin=None if statement.text == draft.written else origin), draft


def _begins_with_cypher_with(tokens: Tokens) -> bool:
    if tokens[0] != b"with":
        return False
    words = (tokens[index] for index in tokens.level(0, len(tokens.words)))
    # In SQL, the first AS is followed by a query in parentheses.
    after_as = islice(dropwhile(lambda word: word != b"as", words), 1, None)
    return next(after_as, b"(") not in _AFTER_SQL_AS and any(w in _AFTER_WITH for w in after_as)


def _checks(draft: Draft, position_of: _Positions) -> Checks | None:
    placed = ((position_of(index), demand) for index, demand in draft.demands)
    demands = dict.fromkeys((n, demand) for n, demand in placed if n is not None and n >= 0)
    misread = misread_strings(draft)
    return Checks(demands=tuple(demands), misread_strings=misread) if demands or misread else None


def _settings(draft: Draft, position_of: _Positions) -> tuple[bytes | int, ...]:
    found = settings_in(draft.tokens, draft.commands)
    placed = (position_of(each) if isinstance(each, int) else each for each in found)
    return tuple(dict.fromkeys(b"" if each is None else each for each in placed))


def _command(tokens: Tokens, command: Effects) -> Command:
    stop = min(command.stop, command.start + 4)
    return Command(command.kind, tuple(tokens.words[command.start : stop]))


def _merges(draft: Draft) -> bool:
    if any(command.tree.problem for command in draft.commands):
        return b"merge" in draft.tokens.words
    return any(clause.keyword == b"merge" for clause in draft.clauses)


def _cursor_source(tokens: Tokens, command: Effects) -> slice | None:
    """DECLARE takes only SQL, so a statement that is itself Cypher has to become a subquery."""
    if not (command.cypher and is_cypher(tokens, command.start)):
        return None
    # Counted from each end, since edits change only what lies between.
    after = len(tokens.text) - tokens.spans[command.stop - 1][1]
    return slice(tokens.spans[command.start][0], -after or None)
