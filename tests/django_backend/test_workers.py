import pytest

from tests.driving import ask, eventually


def test_a_command_has_no_deadline_until_it_asks_for_one(project):
    project.options["deadline"] = 0.2
    project.run_scenario()


def test_a_thread_that_ends_without_closing_loses_no_slot_and_commits_nothing(migrated):
    migrated.options["pool"] = {"min_size": 1, "max_size": 1, "timeout": 5}
    migrated.run_scenario()


def test_a_forked_child_leaves_the_borrows_of_every_parent_thread_alone(migrated):
    migrated.run_scenario()


def test_a_loop_that_closes_old_connections_survives_a_lost_one(migrated):
    migrated.run_scenario()
    assert ask(migrated.dsn, "SELECT count(*) FROM box_ticket") == 3


@pytest.fixture
def queue(tmp_path, monkeypatch):
    (tmp_path / "queue").mkdir()
    monkeypatch.setenv("QUEUE", str(tmp_path / "queue"))
    return tmp_path / "queue"


def test_a_celery_prefork_child_keeps_one_connection_for_all_its_tasks(project, queue):
    project.options["pool"] = {"max_size": 2}
    project.run_scenario()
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
    restartable.run_scenario()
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
    migrated.run_scenario()


@pytest.mark.cypher
def test_a_plain_thread_names_its_tenant_by_the_calls(migrated):
    migrated.run_scenario()
