import datetime
import pickle

import psycopg
import pytest
from box.models import Ticket
from django import db
from django.db import connection, transaction
from django.db.backends.signals import connection_created

from agensgraph_pool import errors
from cases.helpers import value

pytestmark = pytest.mark.django_db(transaction=True)


def seats():
    return list(Ticket.objects.order_by("seat").values_list("seat", flat=True))


def test_fields_come_back_as_they_were_saved():
    sold = datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC)
    fields = {"extras": {"a": ["123", "C:\\new"]}, "tags": ["100%", "it's"], "sold": sold}
    Ticket.objects.create(seat=1, **fields)
    found = Ticket.objects.filter(extras__a__0="123", tags__contains=["it's"])
    assert found.values(*fields).get() == fields


def test_a_value_that_cannot_be_read_raises_django_s_error():
    Ticket.objects.create(seat=1)
    connection.execute_query("UPDATE box_ticket SET sold = 'infinity'")
    with pytest.raises(db.DataError):
        Ticket.objects.get()


def test_an_inner_block_rolls_back_alone_and_hooks_wait_for_the_commit():
    called = []
    with transaction.atomic():
        Ticket.objects.create(seat=1)
        transaction.on_commit(lambda: called.append(seats()))
        with pytest.raises(db.IntegrityError) as raised, transaction.atomic():
            Ticket.objects.bulk_create([Ticket(seat=2)])
            Ticket.objects.create(seat=1)
        assert not called
    assert called == [[1]]
    assert type(raised.value) is db.IntegrityError
    assert isinstance(raised.value.__cause__, psycopg.errors.UniqueViolation)


def test_select_for_update_locks_the_row():
    Ticket.objects.create(seat=1)
    other = connection.copy()
    with transaction.atomic(), pytest.raises(db.OperationalError, match="lock"):
        Ticket.objects.select_for_update().get()
        other.execute_query("SELECT FROM box_ticket FOR UPDATE NOWAIT")
    other.close()


def test_iterator_gives_every_row_in_and_out_of_a_transaction():
    Ticket.objects.bulk_create(Ticket(seat=seat) for seat in range(25))
    wanted = Ticket.objects.filter(seat__gte=5).order_by("seat")
    assert [it.seat for it in wanted.iterator(chunk_size=3) if seats()] == list(range(5, 25))
    with transaction.atomic():
        rows = wanted.iterator(chunk_size=3)
        assert next(rows).seat == 5
        assert value("SELECT count(*) FROM pg_cursors WHERE name LIKE '_django%'") == 1
        assert len(list(rows)) == 19


def test_the_schema_editor_runs_a_script():
    with connection.schema_editor() as editor:
        editor.execute("CREATE TABLE note (a text); INSERT INTO note VALUES (%s)", ["a;b"])
        assert value("SELECT a FROM note") == "a;b"
        editor.execute("DROP TABLE note")


def test_the_time_zone_follows_the_settings_on_a_held_borrow_and_on_the_next(settings):
    assert value("SHOW TimeZone") == "UTC"
    with transaction.atomic():
        settings.USE_TZ = False
        settings.TIME_ZONE = "Asia/Seoul"
        assert value("SELECT '2024-01-01 00:00Z'::timestamptz") == datetime.datetime(2024, 1, 1, 9)
    connection.close()
    assert value("SELECT '2024-01-01 00:00Z'::timestamptz") == datetime.datetime(2024, 1, 1, 9)
    connection.close()


def test_connection_created_is_sent_for_each_borrow():
    seen = []

    def receiver(connection, **_):
        seen.append(connection.execute_query("SELECT 1").records)

    connection_created.connect(receiver)
    for _ in range(2):
        connection.close()
        seats()
    connection_created.disconnect(receiver)
    assert seen == [[(1,)], [(1,)]]


def test_a_deadline_raises_an_error_of_both_families_that_can_be_pickled():
    with pytest.raises(db.OperationalError) as raised, connection.set_deadline("0.3"):
        value("SELECT pg_sleep(20)")
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), errors.DeadlineExceeded)
    connection.close()
    assert value("SHOW statement_timeout") == "0"


def test_closing_in_a_block_loses_the_block_and_no_more():
    with transaction.atomic():
        Ticket.objects.create(seat=1)
        connection.close()
        with pytest.raises(db.Error):
            seats()
    assert seats() == []
