"""What `../../test_workers.py` runs inside the project."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from box.models import Ticket
from cases.helpers import fetch, value
from django.conf import settings
from django.db import close_old_connections, connection, transaction

from agensgraph_pool import errors
from tests.driving import ask


def test_a_command_has_no_deadline_until_it_asks_for_one():
    connection.execute_query("SELECT pg_sleep(0.4)")
    connection.set_deadline(0.2)
    with pytest.raises(errors.DeadlineExceeded):
        connection.execute_query("SELECT pg_sleep(20)")
    connection.close()
    connection.execute_query("SELECT pg_sleep(0.4)")


def test_a_thread_that_ends_without_closing_loses_no_slot_and_commits_nothing():
    def forgetful():
        transaction.set_autocommit(False)
        Ticket.objects.create(seat=1)

    gc.disable()
    for _ in range(5):
        thread = threading.Thread(target=forgetful)
        thread.start()
        thread.join()
    assert Ticket.objects.count() == 0
    assert connection.pool.get_stats()["requests_errors"] == 0


def test_a_forked_child_leaves_the_borrows_of_every_parent_thread_alone():
    def mark():
        connection.execute_query("SET app.mark = 'kept'")
        return value("SELECT pg_backend_pid()")

    with ThreadPoolExecutor(1) as other:
        parents = {mark(), other.submit(mark).result()}
        if not (child := os.fork()):
            os._exit(value("SELECT pg_backend_pid()") in parents)
        assert os.waitpid(child, 0)[1] == 0
        assert value("SHOW app.mark") == other.submit(value, "SHOW app.mark").result() == "kept"


def test_a_loop_that_closes_old_connections_survives_a_lost_one():
    for seat in range(3):
        close_old_connections()
        Ticket.objects.create(seat=seat)
        pid = value("SELECT pg_backend_pid()")
        ask(settings.DSN, "SELECT pg_terminate_backend(%s, 5000)", [pid])


def test_a_celery_prefork_child_keeps_one_connection_for_all_its_tasks():
    from box.tasks import note_backend  # Only with a queue.

    connection.execute_query("CREATE TABLE seen (pid int)")
    for _ in range(4):
        note_backend.delay()


def test_a_celery_prefork_worker_serves_tasks_across_a_restart():
    from box.tasks import sell

    for n in range(8):
        sell.delay(n)


def test_a_scheduler_s_thread_works_after_its_connections_were_lost():
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    kill = "SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity"
    for seat in range(3):
        Ticket.objects.create(seat=seat)
        assert ask(settings.DSN, f"{kill} WHERE {others}")
    assert Ticket.objects.count() == 3


def test_a_plain_thread_names_its_tenant_by_the_calls():
    def job():
        with pytest.raises(errors.TenantError):
            Ticket.objects.count()
        connection.set_graph("moviekb")
        with pytest.raises(errors.TenantError):
            Ticket.objects.count()
        connection.set_settings({"app.tenant": "south"})
        tenant = value("SHOW app.tenant")
        close_old_connections()
        return tenant

    assert fetch("/run", graph="moviekb", settings='{"app.tenant": "north"}').status_code == 200
    with ThreadPoolExecutor(1) as thread:
        assert [thread.submit(job).result() for _ in range(2)] == ["south"] * 2
