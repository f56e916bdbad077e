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


@pytest.mark.parametrize("pool", [{}, {"pool": {"min_size": 1}}], ids=["kept", "closed each task"])
def test_a_celery_prefork_worker_serves_tasks_across_a_restart(
    restartable, own_server, pool, tmp_path, monkeypatch
):
    (tmp_path / "queue").mkdir()
    monkeypatch.setenv("QUEUE", str(tmp_path / "queue"))
    restartable.options |= {"deadline": 0.2, **pool}
    worker = restartable.start("-m", "celery", "-A", "box.tasks", "worker", "--concurrency=2")
    try:
        for sold in (4, 8):
            restartable.script(
                f"from box.tasks import sell\nfor n in range({sold - 4}, {sold}): sell.delay(n)"
            )
            count = f"SELECT count(*) = {sold} FROM box_ticket"
            eventually(lambda count=count: ask(restartable.dsn, count), 60)
            own_server.restart()
    finally:
        worker.terminate()
        worker.wait()
