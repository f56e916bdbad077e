"""The rule for a SET or a REMOVE of many items.

The server plans each item around several copies of the one before, at about 12 kB a copy. So eight
items of a SET take 800 MB, and each further one four times as much.
"""

from collections.abc import Container, Iterable, Iterator
from itertools import groupby

from ...errors import UnsafeStatement
from ..draft import Draft
from ..effects import commands_in
from ..functions import Type
from ..rewriting import Part
from ..tokens import STRING, Tokens, quoted_name, quoted_string
from ..tree import UPDATES, Assignment, Clause, Form, Role, Span
from .common import within

_MOST_COPIES = 100_000
_FEWEST_JOINED = 4


def shorten_updates(draft: Draft) -> None:
    """Make one item of many. Refuse what is still too long, with all that other rules added."""
    for clause in draft.clauses:
        for run in _independent_runs(draft, clause) if clause.keyword == b"set" else ():
            if len(run) >= _FEWEST_JOINED:
                _join(draft, run)
    if sum(it.stop - it.start for it in draft.expressions if it.role is Role.TARGET) <= 3:
        return  # It is one item such as `n.key`.
    vertices = {it.name for it in draft.elements if draft.tokens[it.start] == b"("}
    sent = commands_in(Tokens(draft.edits.apply(), draft.tokens.standard_strings), True)
    for query in (query for command in sent for query in command.tree.queries):
        for keyword, clauses in groupby(query.clauses, lambda clause: clause.keyword):
            if keyword in UPDATES and _copies(clauses, vertices) > _MOST_COPIES:
                raise UnsafeStatement(
                    f"so many items on one variable in a {keyword.decode().upper()} can take all "
                    "of the server's memory. Write them as one: `SET n += {a: x, b: y}`, or "
                    "`SET n += %s` with a dict in which None removes a key"
                )


def _independent_runs(draft: Draft, clause: Clause) -> Iterator[list[Assignment]]:
    """Adjacent items `n.key = value` on one variable, of which none reads an earlier one's key."""
    run: list[Assignment] = []
    written = {STRING}  # A key that is a string may be any key.
    for item in clause.assignments:
        is_plain = _is_plain(draft, item)
        if run and not (is_plain and _may_join(item, run[0].target.parts[0].word, written)):
            yield run
            run, written = [], {STRING}
        if is_plain:
            run.append(item)
            written.add(item.target.word)
    yield run


def _is_plain(draft: Draft, item: Assignment) -> bool:
    target = item.target
    is_key = target.form is Form.PROPERTY and target.word != STRING and item.sign == b"="
    is_bare = item.start == target.start + 4  # `n.key =`, with no more tokens.
    return is_key and is_bare and draft.facts.types[item.value] is not Type.ELEMENT


def _may_join(item: Assignment, name: bytes, written: Container[bytes]) -> bool:
    parts = [*within(item.value)]
    harmless = {it.parts[0] for it in parts if it.form is Form.PROPERTY and it.word not in written}
    reads = (it.form is Form.SUBQUERY or (it.word == name and it not in harmless) for it in parts)
    return item.target.parts[0].word == name and not any(reads)


def _join(draft: Draft, run: list[Assignment]) -> None:
    """A NULL becomes JSON's null, which the server removes unless allow_null_properties is on."""
    name = quoted_name(run[0].target.parts[0].word)
    parts: list[Part] = [b"%b = properties(%b)" % (name, name)]
    for item in run:
        key = quoted_string(item.target.word)
        parts += [b" || jsonb_build_object(%b, (" % key, item, b")::jsonb)"]
    draft.edits.replace(Span(run[0].target.start, run[-1].stop), *parts)


def _copies(clauses: Iterable[Clause], vertices: Container[bytes | None]) -> int:
    """An item copies its element for each other field, for its target, and for each read."""
    copies: dict[bytes, int] = {}
    for clause in clauses:
        items = [(it.target, [*within(it.value)], 2) for it in clause.assignments]
        for target, reads, own in items + [(it, [], 1) for it in clause.items]:
            name = [*within(target)][-1].word
            own = own * bool(target.parts) + (2 if name in vertices else 4)
            read = sum(copies.get(it.word, 0) for it in reads if it.form is Form.VARIABLE)
            size = len(reads) // 10  # A large value weighs as much as several copies.
            copies[name] = min(own * copies.get(name, 1) + read + size, _MOST_COPIES + 1)
    return max(copies.values())
