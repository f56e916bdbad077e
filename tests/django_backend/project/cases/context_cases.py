"""Outside a request."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import sync_to_async
from box.models import Ticket
from django import db
from django.db import close_old_connections, connection, transaction
from django.db.backends.signals import connection_created

from agensgraph_pool.scope import Scope
from cases.helpers import value

pytestmark = pytest.mark.django_db(transaction=True)

TENANT = "SELECT coalesce(current_setting('app.tenant', true), '')"


@pytest.fixture(autouse=True)
def closed(transactional_db):
    connection.close()


def kill_own_connection():
    with pytest.raises(db.OperationalError):
        connection.execute_query("SELECT pg_terminate_backend(pg_backend_pid())")


def test_the_orm_and_plain_reads_hold_no_connection():
    for work in [
        lambda: Ticket.objects.create(seat=1),
        lambda: Ticket.objects.get_or_create(seat=2),
        lambda: Ticket.objects.update_or_create(seat=3),
        lambda: Ticket.objects.update(tags=[]),
        lambda: list(Ticket.objects.iterator(chunk_size=1)),
        lambda: Ticket.objects.all().delete(),
        lambda: connection.execute_query("SELECT count(*) FROM box_ticket"),
        lambda: connection.cursor().execute("SELECT 1") and None,
        lambda: transaction.on_commit(Ticket.objects.count),
    ]:
        work()
        assert not connection.pool.connections_lent


def test_an_open_cursor_a_transaction_and_a_raw_statement_each_keep_it():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
        Ticket.objects.count()
        assert cursor.fetchall() == [(1,)]
    with transaction.atomic():
        assert value("SELECT txid_current()") == value("SELECT txid_current()")
    connection.close()
    connection.execute_query("CREATE TEMP TABLE mine AS SELECT 7")
    Ticket.objects.create(seat=1)
    assert value("TABLE mine") == 7


def test_what_is_set_on_the_driver_s_connection_is_kept():
    connection.ensure_connection()
    connection.connection.execute("SET app.tenant = north")
    assert value(TENANT) == value(TENANT) == "north"
    connection.close()
    with transaction.atomic():
        connection.connection.execute("SET app.tenant = south")
        Ticket.objects.create(seat=1)
    assert value(TENANT) == "south"


def test_a_receiver_s_settings_hold_for_each_query_and_keep_no_connection():
    def receiver(connection, **_):
        connection.execute_query("SET app.tenant = north")

    connection_created.connect(receiver)
    try:
        assert connection.execute_query(TENANT).records == [("north",)]
        assert not connection.pool.connections_lent
    finally:
        connection_created.disconnect(receiver)


def test_idle_threads_leave_the_pool_free():
    size = connection.pool.max_size + 4
    all_done = threading.Barrier(size)

    def work(seat):
        Ticket.objects.create(seat=seat)
        all_done.wait(20)

    with ThreadPoolExecutor(size) as threads:
        list(threads.map(work, range(size)))
        assert Ticket.objects.count() == size


def test_settings_merge_by_name_survive_a_rollback_and_end_with_their_block():
    connection.set_settings({"app.tenant": "north"})
    with connection.set_settings({"work_mem": "7MB"}):
        with pytest.raises(db.DataError), transaction.atomic():
            value("SELECT 1 / 0")
        close_old_connections()
        assert (value(TENANT), value("SHOW work_mem")) == ("north", "7MB")
        assert connection.pool.execute_query(TENANT).records == [("north",)]
    assert value("SHOW work_mem") != "7MB"
    for bad in {"role": None}, {"statement_timeout": 1}, "role=x":
        with pytest.raises((ValueError, TypeError)):
            connection.set_settings(bad)
    assert value(TENANT) == "north"


@pytest.mark.parametrize("close", [close_old_connections, lambda: connection.close()])
def test_a_job_s_tenant_ends_when_its_queue_closes_the_connection(close):
    connection.set_settings({"app.tenant": "north"})
    close()
    assert value(TENANT) == ""


def test_django_s_own_closing_does_not_drop_the_tenant(settings):
    connection.set_settings({"app.tenant": "north"})
    with connection.temporary_connection():
        pass
    with pytest.raises(db.Error), transaction.atomic():
        kill_own_connection()
        value("SELECT 1")
    settings.USE_TZ = False  # Another pool.
    assert value(TENANT) == "north"


def test_tasks_that_share_a_thread_and_a_connection_keep_their_own_settings():
    async def work(tenant):
        await connection.aset_settings({"app.tenant": tenant})
        await connection.aexecute_query("SET work_mem = '7MB'")
        return {await sync_to_async(value)(TENANT) for _ in range(5)}

    async def main():
        seen = await asyncio.gather(work("north"), work("south"))
        seen.append(await sync_to_async(value)(TENANT))
        await sync_to_async(close_old_connections)()
        return seen

    assert asyncio.run(main()) == [{"north"}, {"south"}, ""]


def test_a_scope_of_the_pool_reaches_the_orm_in_an_open_transaction():
    with transaction.atomic():
        with connection.pool.scope(deadline=50, settings={"app.tenant": "north"}):
            assert (value(TENANT), value("SHOW statement_timeout") != "0") == ("north", True)
            with connection.set_settings({"app.tenant": "south"}):
                assert value(TENANT) == "south"
            assert value(TENANT) == "north"
        assert (value(TENANT), value("SHOW statement_timeout")) == ("", "0")


def test_changing_the_tenant_again_and_again_piles_up_no_scopes():
    for number in range(2000):
        connection.set_settings({"app.tenant": number})
        with connection.set_deadline(60):
            pass
    gc.collect()
    assert sum(type(it).__mro__.count(Scope) for it in gc.get_objects()) < 20
    assert value(TENANT) == "1999"


def test_the_driver_s_transaction_block_inside_atomic_is_a_savepoint():
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        with connection.connection.transaction():
            Ticket.objects.create(seat=1)
        raise ZeroDivisionError
    assert not Ticket.objects.exists()


def test_the_driver_s_transaction_block_outside_atomic_commits():
    with connection.cursor() as cursor, cursor.connection.transaction():
        Ticket.objects.create(seat=1)
        cursor.close()
        Ticket.objects.create(seat=2)
    connection.close()
    assert Ticket.objects.count() == 2
