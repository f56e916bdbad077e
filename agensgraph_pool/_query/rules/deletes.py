"""Rules for the rows that a DELETE passes on."""

from itertools import pairwise

from ...errors import UnsafeStatement
from ..draft import Draft
from ..functions import Type
from ..rewriting import Part
from ..tokens import quoted_name, word_set
from ..tree import PROJECTIONS, Clause, Expression, Form, Role
from .common import ROW_NUMBER, fresh_rows, named_as

_READ_ELEMENTS = word_set("count id label labels type properties keys")


def keep_rows_through_deletes(draft: Draft) -> None:
    """DETACH DELETE repeats a row for each edge that it removes."""
    for query in draft.queries:
        is_read = False
        for clause in reversed(query.clauses):
            if is_read and clause.modifier == b"detach":
                row = draft.new_variable(b"_row", clause)
                closing = b" WITH DISTINCT *, %b ORDER BY %b" % (fresh_rows(draft, clause), row)
                draft.edits.wrap(clause, b"WITH *, %b AS %b " % (ROW_NUMBER, row), clause, closing)
            is_read |= clause.keyword not in (b"delete", b"finish")


def read_before_deleting(draft: Draft) -> None:
    """A deleted vertex or edge is NULL. So what later clauses read of it is computed first."""
    for query in draft.queries:
        delete = None
        for before, clause in pairwise(query.clauses):
            if before.keyword in PROJECTIONS:
                delete = None
            elif before.keyword == b"delete":
                delete = delete or before
            # Any variable may hold what was deleted, such as an edge that DETACH removed.
            is_next = before.keyword == b"delete" and clause.keyword in PROJECTIONS
            for read in (each for each in clause.expressions if _reads_element(draft, each)):
                if is_next or read.parts[0] in draft.facts.deleted:
                    _carry(draft, read, delete)


def _reads_element(draft: Draft, read: Expression) -> bool:
    is_call = read.form is Form.CALL and read.word in _READ_ELEMENTS and len(read.parts) == 1
    if not (is_call or (read.form is Form.PROPERTY and read.role is not Role.TARGET)):
        return False
    return read.parts[0].form is Form.VARIABLE and draft.facts.types[read.parts[0]] is Type.ELEMENT


def _carry(draft: Draft, read: Expression, delete: Clause | None) -> None:
    if delete is None:
        raise UnsafeStatement(
            "a deleted vertex or edge is NULL on this server. Compute what is needed of it first, "
            "as in `WITH a, a.name AS name DELETE a WITH name ...`"
        )
    column = draft.new_variable(b"_deleted", delete)
    value: Part = draft.edits.so_far(read)
    if read.form is Form.CALL and read.word == b"count":
        value = b"id(%b)" % quoted_name(read.parts[0].word)
        draft.edits.replace(read.parts[0], column)
    else:
        draft.edits.wrap(read, *named_as(read, column))
    draft.edits.wrap(delete, b"WITH *, ", value, b" AS %b " % column, delete)
