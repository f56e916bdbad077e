"""Finding the Cypher queries in a statement, and the clauses of each."""

from typing import NamedTuple

from .tokens import CLOSERS, Tokens, word_set

PATH_FINDERS = word_set("shortestpath allshortestpaths dijkstra")
WRITE_CLAUSES = word_set("create merge set remove delete")

_HEADS = word_set("match optional create merge unwind return load")
_SET_OPERATORS = word_set("union intersect except")
_RESERVED_CLAUSES = word_set("match create merge unwind return with where order limit on")
# These may also name a variable. They begin a clause only where no operand is due.
_UNRESERVED_CLAUSES = word_set("set remove delete detach optional load skip")
_BEFORE_OPERAND = word_set(
    ", = += <> != < > <= >= =~ + - / % ^ @ | & ~ # ? and or not in by distinct case when then else"
)
_AFTER_SQL_COLUMN = word_set(
    ", ) . :: = <> != < > <= >= / | is in and or as between like ilike asc desc"
)


class Clause(NamedTuple):
    keyword: bytes
    start: int
    stop: int


class Query(NamedTuple):
    clauses: list[Clause]

    @property
    def start(self) -> int:
        return self.clauses[0].start

    @property
    def first_write(self) -> Clause | None:
        return next((clause for clause in self.clauses if clause.keyword in WRITE_CLAUSES), None)


def find_queries(tokens: Tokens, start: int, stop: int) -> list[Query]:
    """The Cypher queries in one statement. Each side of a UNION is a query of its own."""
    return [
        Query(_clauses(tokens, index, stop))
        for index in range(start, stop)
        if tokens.words[index] in _HEADS
        and (index == start or _may_follow(tokens, index - 1))
        and _is_head(tokens, index)
    ]


def has_star(tokens: Tokens, clause: Clause) -> bool:
    """Whether a WITH or a RETURN passes on every variable."""
    first = clause.start + (2 if tokens[clause.start + 1] == b"distinct" else 1)
    return any(tokens[start] == b"*" for start, _ in tokens.split(first, clause.stop))


def _may_follow(tokens: Tokens, index: int) -> bool:
    """Whether a query can begin after this token."""
    if tokens[index] in (b"all", b"distinct"):
        index -= 1
        return tokens[index] in _SET_OPERATORS and tokens[index - 1] not in (b".", b"as")
    if tokens[index] in _SET_OPERATORS:
        return tokens[index - 1] not in (b".", b"as")
    return tokens[index] == b"("


def _is_head(tokens: Tokens, index: int) -> bool:
    """Tell Cypher from SQL's CREATE, MERGE and LOAD, and from columns with these names."""
    match tokens[index]:
        case b"optional":
            return tokens[index + 1] == b"match"
        case b"return" | b"unwind":
            return tokens[index + 1] not in _AFTER_SQL_COLUMN
        case b"load":
            name = index + 2
            while tokens[name + 1] == b".":
                name += 2
            return tokens[index + 1] == b"from" and tokens[name + 1] == b"as"
    after = tokens[index + 1]
    return after == b"(" or after in PATH_FINDERS or tokens[index + 2] == b"="


def _clauses(tokens: Tokens, start: int, stop: int) -> list[Clause]:
    starts = []
    operand_due = name_due = False
    previous = b""
    for index in tokens.level(start, stop):
        word = tokens.words[index]
        if name_due:
            word, name_due, operand_due = b"", False, False
        elif word in CLOSERS or word in _SET_OPERATORS:
            stop = index
            break
        elif word in (b".", b"::", b"as"):
            name_due = True
        elif previous == b"on":
            operand_due = False  # ON MATCH and ON CREATE begin nothing
        elif word in (b"starts", b"ends") and operand_due:
            word, operand_due = b"", False
        elif word == b"with" and previous in (b"starts", b"ends"):
            operand_due = True
        elif word in _RESERVED_CLAUSES or (word in _UNRESERVED_CLAUSES and not operand_due):
            starts.append(index)
            operand_due = word != b"detach"
        elif word in (b"*", b"contains"):
            operand_due = not operand_due
        else:
            operand_due = word in _BEFORE_OPERAND
        previous = word
    stops = [*starts[1:], stop]
    return [Clause(tokens[first], first, last) for first, last in zip(starts, stops, strict=True)]
