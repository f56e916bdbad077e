"""Reads the Cypher in one command, by the grammar of AgensGraph 2.18, which includes the earlier.

It accepts more than the server does: what is wrong but unambiguous is left for the server to
reject. SQL is only searched for the Cypher inside it.
"""

from collections.abc import Callable
from typing import ClassVar, NoReturn, TypeVar

from .tokens import STRING, Tokens, word_set
from .tree import (
    COMPARISONS,
    STRING_TESTS,
    Assignment,
    Clause,
    Element,
    Expression,
    Form,
    Path,
    Query,
    Role,
    Span,
    Tree,
)

MAX_DEPTH = 100

RESERVED = word_set(
    """
    all analyse analyze and any array as asc asymmetric both case cast check collate column
    constraint create default deferrable desc distinct do else end except false fetch for foreign
    from grant group having in initially intersect into lateral leading limit match merge not null
    offset on only or order placing primary references return returning select some symmetric table
    then to trailing true union unique unwind using variadic when where window with
    """
)
_CONSTANTS = word_set(
    """
    true false null current_date current_time current_timestamp localtime localtimestamp user
    current_role current_user session_user current_catalog current_schema current_graph
    current_property_graph
    """
)
_HEADS = word_set("match return unwind optional create merge insert load for let call finish")
_SET_OPERATORS = word_set("union intersect except")
_PATH_FINDERS = word_set("shortestpath allshortestpaths dijkstra")
_QUANTIFIERS = word_set("all any none single")
_BRACED = word_set("exists count collect array value")
_TYPE_ENDINGS = word_set("precision varying character char year month day hour minute second to")
_SIGNS = frozenset(b"~!@#^&|`?+-*/%<>=")
_BAD_BOUNDS = "the bounds of a variable-length edge must be whole numbers from 0, as in `*1..3`"

_OR, _XOR, _AND, _NOT, _IS, _COMPARE, _IN, _OTHER, _ADD, _MULTIPLY, _POWER, _SIGN, _TEST = range(13)
_PRECEDENCE = {
    b"or": _OR,
    b"xor": _XOR,
    b"and": _AND,
    b"is": _IS,
    b"in": _IN,
    b"operator": _OTHER,
    b"+": _ADD,
    b"-": _ADD,
    b"*": _MULTIPLY,
    b"/": _MULTIPLY,
    b"%": _MULTIPLY,
    b"^": _POWER,
    **dict.fromkeys([*COMPARISONS, b"+="], _COMPARE),
    **dict.fromkeys(STRING_TESTS, _TEST),
}

_T = TypeVar("_T")


class _Unreadable(Exception):
    pass


def parse(tokens: Tokens, start: int, stop: int) -> Tree:
    """Read one command, or what follows its EXPLAIN or PREPARE."""
    parser = _Parser(tokens, start, stop)
    try:
        parser.command()
    except _Unreadable as problem:
        return Tree(problem=str(problem), problem_at=parser.at)
    return parser.tree


def is_cypher(tokens: Tokens, start: int) -> bool:
    """Whether the command that begins here is itself Cypher."""
    index = start
    while tokens[index] == b"(":
        index += 1
    return _is_head(tokens, index) or tokens[start] == b"finish"


def _is_head(tokens: Tokens, index: int) -> bool:
    """Tell Cypher's first clause from SQL's commands, and from columns and functions."""
    word, after = tokens[index], tokens[index + 1]
    if word not in _HEADS:
        return False
    match word:
        case b"optional":
            return after in (b"match", b"call")
        case b"create" | b"merge" | b"insert":
            is_pattern = after == b"(" or after in _PATH_FINDERS or tokens[index + 2] == b"="
            # Inside parentheses `insert(...)` may be a function, and Cypher there goes on.
            is_call = tokens[index - 1] == b"(" and word == b"insert" and after == b"("
            return is_pattern and not (is_call and _ends_operand(tokens, index + 1))
        case b"load":
            name = index + 2
            while tokens[name + 1] == b".":
                name += 2
            return after == b"from" and tokens[name + 1] == b"as"
        case b"let":
            return tokens.is_name(index + 1) and tokens[index + 2] == b"="
        case b"call":
            return tokens[tokens.partners[index + 1] + 1 if after == b"(" else index + 1] == b"{"
        case b"for":
            return tokens[index + 2] == b"in"
    is_column = tokens[index - 1] == b"(" and (after in COMPARISONS or after in (b",", b")", b"."))
    return word != b"finish" and not is_column


def _ends_operand(tokens: Tokens, opener: int) -> bool:
    after = tokens.partners[opener] + 1
    is_edge = b"[" in (tokens[after + 1], tokens[after + 2]) and tokens[after] in (b"-", b"<")
    has_label = tokens[opener + 1] in (b":", b"{") or tokens[opener + 2] in (b":", b"{")
    return not (is_edge or has_label or tokens[after] in _HEADS or tokens[after] == b"set")


class _Parser:
    def __init__(self, tokens: Tokens, start: int, stop: int) -> None:
        self.tree = Tree()
        self._tokens = tokens
        self.at, self._stop = start, stop
        self._word = tokens[start] if start < stop else b""
        self._depth = 0
        self._clause = Clause(start, start, b"")
        self._locals: list[bytes] = []
        self._lists: dict[bytes, Expression] = {}

    def command(self) -> None:
        if is_cypher(self._tokens, self.at):
            self.tree.roots += self._composite([])
            self._expect(b"")
        elif not self._graph_definition():
            self._sql(self._stop)

    # Tokens

    def _move_to(self, index: int) -> None:
        self.at = index
        self._word = self._tokens.words[index] if index < self._stop else b""

    def _take(self) -> bytes:
        word = self._word
        self._move_to(self.at + 1)
        return word

    def _peek(self, ahead: int = 1) -> bytes:
        return self._tokens[self.at + ahead]

    def _accept(self, *words: bytes) -> bytes:
        return self._take() if self._word in words else b""

    def _expect(self, word: bytes) -> None:
        if self._word != word:
            self._fail()
        self._take()

    def _fail(self) -> NoReturn:
        # A literal may be somebody's data, so it is not quoted.
        if not self._word:
            raise _Unreadable("it ends too early")
        is_literal = self._word == STRING or self._word.lstrip(b".")[:1].isdigit()
        what = "a literal" if is_literal else f"`{self._word[:63].decode(errors='replace')}`"
        raise _Unreadable(f"{what} is unexpected")

    def _label(self) -> bytes:
        """Any word, even a reserved one."""
        name = self._tokens.name(self.at)
        if not (self._word and self._tokens.is_name(self.at)) or self._word.startswith(b"u&"):
            self._fail()
        self._take()
        return name

    def _at_name(self) -> bool:
        return self._word not in RESERVED and self._tokens.is_name(self.at)

    def _name(self) -> bytes:
        return self._label() if self._at_name() else self._fail()

    def _qualified_name(self) -> bytes:
        name = self._label()
        while self._accept(b"."):
            name = self._label()
        return name

    def _series(self, read: Callable[[], _T], closer: bytes | None = None) -> list[_T]:
        items = [] if self._word == closer else [read()]
        while self._accept(b","):
            items.append(read())
        if closer:
            self._expect(closer)
        return items

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _Unreadable(f"it is nested more than {MAX_DEPTH} deep")

    # SQL

    def _sql(self, stop: int) -> None:
        tokens, start, stop = self._tokens, self.at, min(stop, self._stop)
        for index in [n for n in range(start, stop) if tokens.words[n] in _HEADS]:
            if index > self.at and tokens[index - 1] == b"(" and _is_head(tokens, index):
                self.tree.sql.append(Span(start, index))
                self._move_to(index)
                self.tree.roots += self._composite([])
                start = self.at
                self._expect(b")")
        self.tree.sql.append(Span(start, stop))
        self._move_to(stop)

    def _at_sql(self) -> bool:
        """Whether SQL begins here, just inside a bracket."""
        if self._word == b"(" and self._peek() == b"select":
            return self._tokens[self._tokens.partners[self.at] + 1] in _SET_OPERATORS
        is_values = self._word == b"values" and self._peek() == b"("
        return is_values or self._word in (b"select", b"with", b"table")

    def _bracketed_sql(self) -> None:
        self._descend()
        self._sql(self._tokens.partners[self.at - 1])
        self._depth -= 1

    def _graph_definition(self) -> bool:
        """The expressions of a property index or a constraint, as a clause named `define`."""
        tokens = self._tokens
        head = tokens.words[self.at : self.at + 4]
        if self._word != b"create" or b"trigger" in head:
            return False
        if [b"property", b"index"] in (head[1:3], head[2:4]) and head[1] != b"table":
            keys = tokens.find(b"(", self.at, self._stop)
            inside = tokens.level(keys + 1, min(tokens.partners.get(keys, 0), self._stop))
            starts = [n for n in inside if tokens[n] == b"("]
        elif head[1:2] == [b"constraint"]:
            on = tokens.find(b"on", self.at, self._stop)
            starts = [on + 3] if tokens[on + 2] == b"assert" else []
        else:
            return False
        kind = b"constraint" if head[1] == b"constraint" else b"index"
        self._clause = Clause(self.at, self._stop, b"define", kind)
        for start in starts:
            self._move_to(start)
            self._clause.items.append(self._expression())
        self.tree.queries.append(query := Query([self._clause], []))
        self.tree.roots.append(query)
        return True

    # Queries and clauses

    def _composite(self, upstream: list[Query]) -> list[Query]:
        self._descend()
        last = self._union(upstream)
        queries = list(last)
        while self._accept(b"next"):
            last = self._union(last)
            queries += last
        self._depth -= 1
        return queries

    def _union(self, upstream: list[Query]) -> list[Query]:
        queries = []
        while True:
            if self._accept(b"("):
                queries += self._composite(upstream)
                self._expect(b")")
            else:
                queries.append(self._query(upstream))
            if not self._accept(*_SET_OPERATORS):
                return queries
            self._accept(b"all", b"distinct")

    def _query(self, upstream: list[Query], keyword: bytes | None = None) -> Query:
        """With `keyword`, the first clause is a pattern that has none of its own."""
        outer, clauses = self._clause, []
        while read := self._CLAUSES.get(keyword or self._word):
            self._clause = clause = Clause(self.at, self.at, keyword or self._word)
            if not keyword:
                self._take()
            read(self, clause)
            clause.stop, keyword = self.at, None
            clauses.append(clause)
        if not clauses:
            self._fail()
        self._clause = outer
        self.tree.queries.append(query := Query(clauses, upstream))
        return query

    def _modified(self, clause: Clause) -> None:
        clause.modifier = clause.keyword
        allowed = (b"delete",) if clause.modifier == b"detach" else (b"match", b"call")
        clause.keyword = self._accept(*allowed) or self._fail()
        self._CLAUSES[clause.keyword](self, clause)

    def _pattern(self, clause: Clause) -> None:
        clause.keyword = b"create" if clause.keyword == b"insert" else clause.keyword
        clause.paths = self._series(self._path)

    def _merge(self, clause: Clause) -> None:
        clause.paths = [self._path()]
        while self._accept(b"on"):
            if not self._accept(b"create", b"match"):
                self._fail()
            self._expect(b"set")
            self._set(clause)

    def _set(self, clause: Clause) -> None:
        clause.assignments += self._series(self._assignment)

    def _assignment(self) -> Assignment:
        target = self._expression(Role.TARGET, _IN)
        sign = self._accept(b"=", b"+=") or self._fail()
        start, value = self.at, self._expression(Role.VALUE)
        return Assignment(start, self.at, target, sign, value)

    def _targets(self, clause: Clause) -> None:
        clause.items = self._series(lambda: self._expression(Role.TARGET))

    def _projection(self, clause: Clause) -> None:
        if self._word != b"all" or not self._at_quantifier():
            clause.modifier = (
                b"distinct" if self._accept(b"distinct", b"all") == b"distinct" else b""
            )
        clause.items = self._series(self._item)

    def _item(self) -> Expression:
        start = self.at
        item = self._made(start, Form.STAR) if self._accept(b"*") else self._expression(Role.ITEM)
        self._clause.item_spans.append(Span(start, self.at))
        item.alias = self._label() if self._accept(b"as") else None
        return item

    def _let(self, clause: Clause) -> None:
        clause.items = self._series(self._let_item)

    def _let_item(self) -> Expression:
        name = self._label()
        self._expect(b"=")
        item = self._expression(Role.ITEM)
        item.alias = name
        return item

    def _condition(self, clause: Clause) -> None:
        if clause.keyword == b"filter":
            self._accept(b"where")
        clause.items = [self._expression(Role.CONDITION)]

    def _order(self, clause: Clause) -> None:
        self._expect(b"by")
        clause.items = self._series(self._sort_key)

    def _sort_key(self) -> Expression:
        key = self._expression()
        self._accept(b"asc", b"desc", b"ascending", b"descending")
        if self._accept(b"nulls"):
            self._take()
        return key

    def _count(self, clause: Clause) -> None:
        clause.items = [self._expression(Role.COUNT)]

    def _unwind(self, clause: Clause) -> None:
        clause.items = [self._expression(Role.VALUE)]
        self._expect(b"as")
        clause.names = [self._label()]

    def _for(self, clause: Clause) -> None:
        clause.keyword, clause.names = b"unwind", [self._label()]
        self._expect(b"in")
        clause.items = [self._expression(Role.VALUE)]
        if self._word == b"with" and self._peek() == b"offset":
            self._move_to(self.at + 2)
            clause.names.append(self._label() if self._accept(b"as") else b"offset")

    def _load(self, clause: Clause) -> None:
        self._expect(b"from")
        self._qualified_name()
        self._expect(b"as")
        clause.names = [self._name()]

    def _call(self, clause: Clause) -> None:
        if self._word not in (b"(", b"{"):
            return self._yield(clause)
        if self._accept(b"("):
            self._series(lambda: self._accept(b"*") or self._name(), b")")
        self._expect(b"{")
        clause.queries = self._composite([])
        return self._expect(b"}")

    def _yield(self, clause: Clause) -> None:
        clause.keyword = b"yield"
        start, name = self.at, self._qualified_name()
        self._expect(b"(")
        self._made(start, Form.CALL, name, self._series(self._expression, b")"))
        self._expect(b"yield")
        if not self._accept(b"*"):
            clause.names = self._series(self._yielded)

    def _yielded(self) -> bytes:
        name = self._label()
        return self._label() if self._accept(b"as") else name

    def _finish(self, clause: Clause) -> None:
        pass

    # Patterns

    def _path(self) -> Path:
        names = []
        if self._peek() == b"=" and self._word != b"(":
            names = [self._label()]
        elif self._word == b"(" and self._peek() != b")" and self._peek(2) == b",":
            self._take()
            names = self._series(self._label, b")")
        if names:
            self._expect(b"=")
        searched = self._accept(*_PATH_FINDERS)
        if not searched and self._peek() != b"(":
            return Path(names, self._chain(), searched)
        self._expect(b"(")
        path = Path(names, self._chain(), searched)
        while searched and self._accept(b","):
            self._expression(Role.COUNT if self._accept(b"limit") else Role.OPERAND)
        self._expect(b")")
        return path

    def _chain(self) -> list[Element]:
        elements = [self._element(b"(", b")")]
        while self._word in (b"-", b"<"):
            self._accept(b"<")
            self._expect(b"-")
            elements.append(self._element(b"[", b"]"))
            if not self._accept(b"-", b"->"):
                self._fail()
            elements.append(self._element(b"(", b")"))
        return elements

    def _element(self, opener: bytes, closer: bytes) -> Element:
        element = Element(self.at, self.at)
        self._expect(opener)
        element.name = self._label() if self._at_name() else None
        element.is_local = element.name in self._locals
        while self._accept(b"|" if element.labels else b":"):
            self._name()
            element.labels += 1
        self._accept(b"only")
        if opener == b"[" and self._word[:1] == b"*":
            self._bounds(element)
        if self._accept(b"="):
            element.properties = self._expression(Role.PROPERTIES)
        elif self._word[:1] in (b"{", b"$"):
            element.properties = self._operand()
            element.properties.role = Role.PROPERTIES
        self._expect(closer)
        element.stop = self.at
        return element

    def _bounds(self, edge: Element) -> None:
        edge.variable_length = True
        if not self._accept(b"*"):
            raise _Unreadable(_BAD_BOUNDS)
        least = self._bound(edge)
        edge.bounds = least or b"1", self._bound(edge) if self._accept(b"..") else least
        if self._word[:1] not in b"]{$=":
            raise _Unreadable(_BAD_BOUNDS)

    def _bound(self, edge: Element) -> bytes:
        if self._word[:1] == b"$":
            edge.parameter_as_bound = True
            self._made(self.at, Form.PARAMETER, self._take())
        return self._take() if self._word.isdigit() else b""

    # Expressions

    def _made(
        self, start: int, form: Form, word: bytes = b"", parts: list[Expression] | None = None
    ) -> Expression:
        """The expression from `start` up to the present token."""
        made = Expression(start, self.at, form, word, parts or [])
        self._clause.expressions.append(made)
        return made

    def _expression(self, role: Role = Role.OPERAND, lowest: int = _OR) -> Expression:
        self._descend()
        start, left = self.at, self._operand()
        while True:
            if self._word in (b".", b"[", b"::"):
                left = self._postfix(start, left)
            elif (precedence := self._precedence()) < lowest:
                break
            else:
                left = self._infix(start, left, precedence)
        self._depth -= 1
        left.role = role
        return left

    def _precedence(self) -> int:
        word = self._word
        if word == b"not":
            return _IN if self._peek() == b"in" else -1
        if (word == b"|" and self._locals) or (word == b"is" and self._peek() == b"unique"):
            return -1
        return _PRECEDENCE.get(word, _OTHER if word and word[0] in _SIGNS else -1)

    def _infix(self, start: int, left: Expression, precedence: int) -> Expression:
        operator = self._take()
        if operator == b"is":
            test = b"is not" if self._accept(b"not") else b"is"
            if not self._accept(b"null", b"unknown"):
                self._fail()
            return self._made(start, Form.NULL_TEST, test, [left])
        if operator in (b"starts", b"ends"):
            self._expect(b"with")
        elif operator == b"not":
            operator += b" " + self._take()
        elif operator == b"operator" and self._word == b"(":
            self._move_to(self._tokens.partners[self.at] + 1)
        is_map = self._peek() == b"}" or self._peek(2) == b":"
        if precedence == _IN and self._word == b"{" and not is_map:
            right = self._braced(self.at, b"in")
        else:
            right = self._expression(lowest=precedence + 1)
        return self._made(start, Form.INFIX, operator, [left, right])

    def _postfix(self, start: int, left: Expression) -> Expression:
        sign = self._take()
        if sign == b".":
            return self._made(start, Form.PROPERTY, self._key(), [left])
        if sign == b"::":
            return self._made(start, Form.CAST, self._type(), [left])
        parts = [left] if self._word == b".." else [left, self._expression()]
        form = Form.SLICE if self._accept(b"..") else Form.INDEX
        if form is Form.SLICE and self._word != b"]":
            parts.append(self._expression())
        self._expect(b"]")
        return self._made(start, form, parts=parts)

    def _key(self) -> bytes:
        """A string stands for itself: its content is not read."""
        return self._accept(STRING) or self._label()

    def _type(self) -> bytes:
        name = self._name()
        while self._word in _TYPE_ENDINGS:
            self._take()
        if self._word == b"(" and self._peek().isdigit():
            self._move_to(self._tokens.partners[self.at] + 1)
        if self._word == b"[" and self._peek() == b"]":
            self._move_to(self.at + 2)
            return name + b"[]"
        return name

    def _operand(self) -> Expression:
        start, word = self.at, self._word
        if word == b"not" or (word and word[0] in _SIGNS):
            self._take()
            lowest = {b"not": _NOT, b"-": _SIGN, b"+": _SIGN}.get(word, _OTHER + 1)
            return self._made(start, Form.PREFIX, word, [self._expression(lowest=lowest)])
        if word in (b"(", b"[", b"{", b"case"):
            return self._ENCLOSED[self._take()](self, start)
        if word == STRING:
            return self._made(start, Form.STRING, self._take())
        if self._tokens.is_parameter(start):
            return self._made(start, Form.PARAMETER, self._take())
        if word.removeprefix(b".")[:1].isdigit():
            return self._made(start, Form.NUMBER, self._take())
        return self._named(start, word)

    def _named(self, start: int, word: bytes) -> Expression:
        if self._peek() == b"(":
            return self._function(start, word)
        if self._peek() == b"{" and word in _BRACED:
            return self._braced(start, self._take())
        if word in _CONSTANTS:
            return self._made(start, Form.CONSTANT, self._take())
        name = self._name()
        variable = self._made(start, Form.LOCAL if name in self._locals else Form.VARIABLE, name)
        variable.member_of = self._lists[name] if variable.form is Form.LOCAL else None
        return variable

    def _parenthesised(self, start: int) -> Expression:
        if not self._at_sql():
            inner = self._expression()
            self._expect(b")")
            return inner
        self._bracketed_sql()
        self._expect(b")")
        return self._made(start, Form.SUBQUERY)

    def _map(self, start: int) -> Expression:
        return self._made(start, Form.MAP, parts=self._series(self._entry, b"}"))

    def _entry(self) -> Expression:
        self._key()
        self._expect(b":")
        return self._expression()

    def _list(self, start: int) -> Expression:
        if self._peek() == b"in" and self._at_name():
            return self._comprehension(start, b"", b"]")
        return self._made(start, Form.LIST, parts=self._series(self._expression, b"]"))

    def _comprehension(self, start: int, word: bytes, closer: bytes) -> Expression:
        name = self._name()
        self._expect(b"in")
        # The empty name makes `|` end the list, in which the variable is not yet bound.
        self._locals.append(b"")
        parts = [self._expression()]
        self._locals[-1], self._lists[name] = name, parts[0]
        if self._accept(b"where"):
            parts.append(self._expression(Role.CONDITION))
        if self._accept(b"|"):
            parts.append(self._expression())
        self._locals.pop()
        self._expect(closer)
        return self._made(start, Form.COMPREHENSION, word, parts)

    def _case(self, start: int) -> Expression:
        parts = [] if self._word == b"when" else [self._expression()]
        while self._accept(b"when"):
            parts.append(self._expression())
            self._expect(b"then")
            parts.append(self._expression(Role.RESULT))
        if otherwise := self._accept(b"else"):
            parts.append(self._expression(Role.RESULT))
        self._expect(b"end")
        return self._made(start, Form.CASE, otherwise, parts)

    def _at_quantifier(self) -> bool:
        if self._word not in _QUANTIFIERS or self._peek() != b"(" or self._peek(3) != b"in":
            return False
        closer = self._tokens.partners[self.at + 1]
        return self._tokens.find(b"where", self.at + 2, closer) < closer

    def _function(self, start: int, word: bytes) -> Expression:
        if self._at_quantifier():
            self._move_to(start + 2)
            return self._comprehension(start, word, b")")
        if word in _PATH_FINDERS:
            return self._subquery(start, word, [self._lone_path()])
        name = self._name()
        self._expect(b"(")
        if word in (b"exists", b"size") and self._at_pattern():
            queries = [self._query([], b"match")]
            self._expect(b")")
            return self._subquery(start, word, queries)
        role = Role.RESULT if word == b"coalesce" else Role.OPERAND
        if self._word != b"all" or not self._at_quantifier():
            self._accept(b"distinct", b"all", b"*")
        return self._made(
            start, Form.CALL, name, self._series(lambda: self._expression(role), b")")
        )

    def _at_pattern(self) -> bool:
        return self._word == b"(" or self._word in _PATH_FINDERS

    def _lone_path(self) -> Query:
        outer = self._clause
        self._clause = clause = Clause(self.at, self.at, b"match")
        clause.paths = [self._path()]
        self._clause, clause.stop = outer, self.at
        self.tree.queries.append(query := Query([clause], []))
        return query

    def _braced(self, start: int, word: bytes) -> Expression:
        self._expect(b"{")
        queries = []
        if self._at_sql():
            self._bracketed_sql()
        elif self._at_pattern() and not is_cypher(self._tokens, self.at):
            queries = [self._query([], b"match")]
        else:
            queries = self._composite([])
        self._expect(b"}")
        return self._subquery(start, word, queries)

    def _subquery(self, start: int, word: bytes, queries: list[Query]) -> Expression:
        made = self._made(start, Form.SUBQUERY, word)
        made.queries = queries
        return made

    _CLAUSES: ClassVar[dict[bytes, Callable[["_Parser", Clause], None]]] = {
        **dict.fromkeys([b"optional", b"detach"], _modified),
        **dict.fromkeys([b"match", b"create", b"insert"], _pattern),
        **dict.fromkeys([b"delete", b"remove"], _targets),
        **dict.fromkeys([b"with", b"return"], _projection),
        **dict.fromkeys([b"where", b"filter"], _condition),
        **dict.fromkeys([b"skip", b"offset", b"limit"], _count),
        b"merge": _merge,
        b"set": _set,
        b"let": _let,
        b"order": _order,
        b"unwind": _unwind,
        b"for": _for,
        b"load": _load,
        b"call": _call,
        b"finish": _finish,
    }
    _ENCLOSED: ClassVar[dict[bytes, Callable[["_Parser", int], Expression]]] = {
        b"(": _parenthesised,
        b"[": _list,
        b"{": _map,
        b"case": _case,
    }
