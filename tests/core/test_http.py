"""The HTTP answer and the log line for each error."""

import logging

import psycopg
import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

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


def test_sentry_makes_a_few_events_of_a_flood_of_5xx_and_gets_no_value(dsn):
    events = []

    class InProcess(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    with ConnectionPool(dsn, min_size=1) as pool, pytest.raises(errors.DeadlineExceeded) as late:
        pool.execute_query("SELECT %s::text, pg_sleep(9)", ["hunter2"], deadline=0.3)
    from_logs = LoggingIntegration(event_level=logging.ERROR)  # The default before sentry-sdk 3.
    options = {"default_integrations": False, "integrations": [from_logs]}
    with sentry_sdk.isolation_scope() as scope:
        scope.set_client(sentry_sdk.Client(transport=InProcess(), **options))
        for _ in range(500):
            http.log_answer("GET /films", 503, errors.Overloaded("the pool is overloaded"))
        http.log_answer("GET /films", 504, late.value)
        http.log_answer("GET /films", 409, late.value)
    templates = [event["logentry"]["message"] for event in events]
    assert templates == ["%s answered 503: %s"] * 10 + ["%s answered 504: %s"]
    assert {event["level"] for event in events} == {"error"}
    # Under "threads" Sentry adds the caller's lines of source, which here hold the value.
    sent = str([event | {"threads": None} for event in events])
    assert "hunter2" not in sent and "pg_sleep" not in sent
