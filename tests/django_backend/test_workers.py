import pytest

from tests.driving import ask, eventually


def test_a_command_has_no_deadline_until_it_asks_for_one(project):
    project.options["deadline"] = 0.2
    project.script("""
        connection.execute_query("SELECT pg_sleep(0.4)")
        connection.set_deadline(0.2)
        with pytest.raises(errors.DeadlineExceeded):
            connection.execute_query("SELECT pg_sleep(20)")
        connection.close()
        connection.execute_query("SELECT pg_sleep(0.4)")
    """)


def test_a_thread_that_ends_without_closing_loses_no_slot_and_commits_nothing(migrated):
    migrated.options["pool"] = {"min_size": 1, "max_size": 1, "timeout": 5}
    migrated.script("""
        import gc, threading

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
    """)


def test_a_forked_child_leaves_the_borrows_of_every_parent_thread_alone(migrated):
    migrated.script("""
        import os
        from concurrent.futures import ThreadPoolExecutor

        def mark():
            connection.execute_query("SET app.mark = 'kept'")
            return value("SELECT pg_backend_pid()")

        with ThreadPoolExecutor(1) as other:
            parents = {mark(), other.submit(mark).result()}
            if not (child := os.fork()):
                os._exit(value("SELECT pg_backend_pid()") in parents)
            assert os.waitpid(child, 0)[1] == 0
            assert value("SHOW app.mark") == other.submit(value, "SHOW app.mark").result() == "kept"
    """)


def test_a_loop_that_closes_old_connections_survives_a_lost_one(migrated):
    migrated.script("""
        from django.conf import settings
        from django.db import close_old_connections

        for seat in range(3):
            close_old_connections()
            Ticket.objects.create(seat=seat)
            pid = value("SELECT pg_backend_pid()")
            ask(settings.DSN, "SELECT pg_terminate_backend(%s, 5000)", [pid])
    """)
    assert ask(migrated.dsn, "SELECT count(*) FROM box_ticket") == 3


@pytest.fixture
def queue(tmp_path, monkeypatch):
    (tmp_path / "queue").mkdir()
    monkeypatch.setenv("QUEUE", str(tmp_path / "queue"))
    return tmp_path / "queue"


def test_a_celery_prefork_child_keeps_one_connection_for_all_its_tasks(project, queue):
    project.options["pool"] = {"max_size": 2}
    project.script("""
        from box.tasks import note_backend
        connection.execute_query("CREATE TABLE seen (pid int)")
        for _ in range(4): note_backend.delay()
    """)
    worker = project.start("-m", "celery", "-A", "box.tasks", "worker", "--concurrency=1")
    try:
        eventually(lambda: ask(project.dsn, "SELECT count(*) = 4 FROM seen"), 60)
    finally:
        worker.terminate()
        worker.wait()
    assert ask(project.dsn, "SELECT count(DISTINCT pid) FROM seen") == 1


@pytest.mark.parametrize("pool", [{}, {"pool": {"min_size": 1}}], ids=["default", "pool option"])
def test_a_celery_prefork_worker_serves_tasks_across_a_restart(
    restartable, own_server, pool, queue
):
    restartable.options |= {"deadline": 0.2, **pool}
    restartable.script("from box.tasks import sell\nfor n in range(8): sell.delay(n)")
    # The broker's reader would take a file that is still being written, so each is moved in whole.
    unsent = [*queue.rename(queue.with_name("unsent")).iterdir()]
    queue.mkdir()
    worker = restartable.start("-m", "celery", "-A", "box.tasks", "worker", "--concurrency=2")
    try:
        for sold in (4, 8):
            for message in unsent[sold - 4 : sold]:
                message.rename(queue / message.name)
            count = f"SELECT count(*) = {sold} FROM box_ticket"
            eventually(lambda count=count: ask(restartable.dsn, count), 60)
            own_server.restart()
    finally:
        worker.terminate()
        worker.wait()


def test_outside_a_request_the_tenant_follows_the_context_and_threads_hold_nothing(project):
    assert " passed" in project.pytest("cases/context_cases.py")


def test_a_scheduler_s_thread_works_after_its_connections_were_lost(migrated):
    migrated.script("""
        from django.conf import settings

        others = "datname = current_database() AND pid <> pg_backend_pid()"
        kill = "SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity"
        for seat in range(3):
            Ticket.objects.create(seat=seat)
            assert ask(settings.DSN, f"{kill} WHERE {others}")
        assert Ticket.objects.count() == 3
    """)
