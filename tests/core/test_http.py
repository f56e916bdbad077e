import psycopg
import pytest

from agensgraph_pool import ConnectionPool, errors, http


@pytest.mark.parametrize(
    ("error", "status", "status_after_a_commit"),
    [
        (errors.PoolTimeout(), 503, 500),
        (errors.BorrowTimeout(), 503, 500),
        (errors.Overloaded(), 503, 500),
        (psycopg.OperationalError(), 503, 500),
        (psycopg.errors.SerializationFailure(), 503, 500),
        (errors.CommitUnknown(), 500, 500),
        (errors.DeadlineExceeded(), 504, 504),
        (errors.CommitTimeout(), 504, 504),
    ],
)
def test_a_retry_is_invited_only_when_nothing_may_be_stored(error, status, status_after_a_commit):
    before = http.answer_for(error, may_have_committed=False)
    after = http.answer_for(error, may_have_committed=True)
    assert (before.status, "Retry-After" in before.headers) == (status, status == 503)
    assert (after.status, after.headers) == (status_after_a_commit, {})


@pytest.mark.parametrize("error", [KeyError(), psycopg.DataError(), errors.GraphNotFound()])
def test_other_errors_are_left_to_the_framework(error):
    assert http.answer_for(error, may_have_committed=False) is None


def test_a_description_leaves_out_what_the_server_quotes(dsn):
    with ConnectionPool(dsn, min_size=1) as pool, pytest.raises(psycopg.DataError) as caught:
        pool.execute_query("SELECT %s::int", ("private",))
    assert http.describe(caught.value) == "InvalidTextRepresentation (SQLSTATE 22P02)"


@pytest.mark.parametrize(
    "kind", [KeyError, psycopg.DataError, psycopg.ProgrammingError, errors.UnsafeStatement]
)
def test_a_description_leaves_out_text_that_may_quote_a_query_or_a_value(kind):
    assert http.describe(kind("private")) == kind.__name__


@pytest.mark.parametrize(
    "kind", [errors.PoolTimeout, errors.CommitUnknown, psycopg.OperationalError]
)
def test_a_description_keeps_the_reason_of_the_pool_or_of_libpq(kind):
    assert http.describe(kind("why")) == f"{kind.__name__}: why"
