"""Rules for the rows that a DELETE passes on."""

from ...errors import UnsafeStatement
from ..draft import Draft
from ..functions import Type
from ..rewriting import Part
from ..tokens import quoted_name, word_set
from ..tree import PROJECTIONS, Clause, Expression, Form, Role
from .common import ROW_NUMBER, fresh_rows, named_as

_READ_ELEMENTS = word_set("id label labels type properties keys")


def keep_rows_through_deletes(draft: Draft) -> None:
    """DETACH DELETE repeats a row for each edge that it removes."""
    for query in draft.queries():
        is_read = False
        for clause in reversed(query.clauses):
            if is_read and clause.modifier == b"detach":
                row = draft.new_variable(b"_row", clause)
                closing = b" WITH DISTINCT *, %b ORDER BY %b" % (fresh_rows(draft, clause), row)
                draft.edits.wrap(clause, b"WITH *, %b AS %b " % (ROW_NUMBER, row), clause, closing)
            is_read |= clause.keyword not in (b"delete", b"finish")


def read_before_deleting(draft: Draft) -> None:
    """A deleted vertex or edge is NULL. So what later clauses read of it is computed first."""
    for query in draft.queries():
        delete = None
        for clause in query.clauses:
            columns: list[Part] = []
            for read in (each for each in clause.expressions if _reads_deleted(draft, each)):
                columns += _carry(draft, read, delete)
            if delete and columns:
                draft.edits.wrap(delete, b"WITH *", *columns, b" ", delete)
            if clause.keyword in PROJECTIONS:
                delete = None
            elif clause.keyword == b"delete":
                delete = delete or clause


def _reads_deleted(draft: Draft, read: Expression) -> bool:
    if len(read.parts) != 1 or draft.facts.types[read.parts[0]] is not Type.ELEMENT:
        return False
    is_call = read.form is Form.CALL and (read.word in _READ_ELEMENTS or read.word == b"count")
    is_read = is_call or (read.form is Form.PROPERTY and read.role is not Role.TARGET)
    return is_read and read.parts[0] in draft.facts.deleted


def _carry(draft: Draft, read: Expression, delete: Clause | None) -> list[Part]:
    if delete is None:
        raise UnsafeStatement(
            "a deleted vertex or edge is NULL on this server. Compute what is needed of it first, "
            "as in `WITH a, a.name AS name DELETE a WITH name ...`"
        )
    variable, column = read.parts[0], draft.new_variable(b"_deleted", delete)
    if read.form is Form.CALL and read.word == b"count":
        draft.edits.replace(variable, column)
        return [b", id(%b) AS " % quoted_name(variable.word), column]
    computed = draft.edits.so_far(read)
    draft.edits.wrap(read, *named_as(read, column))
    return [b", ", computed, b" AS ", column]
