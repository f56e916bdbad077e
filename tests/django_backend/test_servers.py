"""Servers that fork or patch behind the pool's back."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.django_backend.web import run, serving

MINE = "SELECT current_setting('app.tenant'), coalesce(current_setting('app.preloaded', true), '')"


def each_request_has_a_connection_of_its_own(client, pause):
    def one(number):
        sign_in = f"SET app.tenant = '{number}'"
        return run(client, sign_in, f"SELECT pg_sleep({pause})", MINE).json()

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(one, range(24))) == [[[str(n), ""]] for n in range(24)]


def test_uwsgi_forks_with_no_python_hooks(migrated):
    migrated.options |= {"deadline": 10, "pool": {"min_size": 2, "max_size": 8}}
    with serving(migrated, "uwsgi") as client:
        assert run(client, "SELECT 1", way="pool").json() == [[1]]
        each_request_has_a_connection_of_its_own(client, 0.05)
        # A thread of the pool could hold the interpreter's lock at a fork, and hang that worker.
        assert client.get("/threads_at_load").json() == 1


@pytest.mark.parametrize("name", ["gevent", "gevent after preload"])
def test_each_greenlet_has_a_connection_and_waits_without_blocking_the_others(migrated, name):
    migrated.options |= {"deadline": 10, "pool": {"min_size": 2, "max_size": 4}}
    with serving(migrated, name) as client, ThreadPoolExecutor(2) as threads:
        each_request_has_a_connection_of_its_own(client, 0.05)
        # One greenlet waits in the server for what only another can do.
        waits = "SELECT pg_advisory_lock(1), pg_sleep(2)"
        asks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
        holder = threads.submit(run, client, waits)
        assert any(run(client, asks).json() == [[1]] for _ in range(200) if not holder.done())
        assert run(client, "SELECT pg_sleep(20)", deadline=0.3).status_code == 504


def test_gunicorn_recycles_its_worker_through_an_outage(restartable, own_server):
    restartable.options["deadline"] = 1
    with serving(restartable, "recycling gunicorn") as client:
        assert client.get("/tickets").status_code == 200
        own_server.stop()
        for _ in range(2):  # Each is answered by a new worker.
            answer = client.get("/tickets")
            assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
        own_server.start()
        assert client.get("/tickets").status_code == 200
