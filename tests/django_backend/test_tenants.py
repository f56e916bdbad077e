"""A request's tenant and deadline reach everything that it does."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import httpx
import pytest

from agensgraph_pool.testing import PgBouncer
from tests.django_backend.web import each_server, run, serving
from tests.driving import ask

NORTH = json.dumps({"role": "pg_monitor", "app.tenant": "north"})
SOUTH = json.dumps({"role": "pg_signal_backend", "app.tenant": "south"})
WHO = "SELECT current_user = 'pg_monitor', coalesce(current_setting('app.tenant', true), '')"
LIMIT = "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'"
SIGN_IN = """
CREATE FUNCTION sign_in(tenant text, local bool) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    PERFORM set_config('app.tenant', tenant, local);
    PERFORM set_config('role', 'pg_monitor', local);
END $$
"""


@each_server
def test_every_way_in_has_the_request_s_deadline_and_its_own_pool_has_the_tenant(
    migrated, graph, name
):
    migrated.options["deadline"] = 20
    migrated.settings = {"MIDDLEWARE": [], "REPLICA": {"OPTIONS": {"deadline": 100}}}
    tenant = {"settings": NORTH} | ({"graph": "north"} if graph else {})
    ask(migrated.dsn, "CREATE GRAPH north" if graph else "SELECT 1")
    with serving(migrated, name) as client:
        for view in "/run", "/run_async":
            for way in "connection", "pool", "other pool", "replica":
                own = way != "other pool"  # The replica is a MIRROR.
                answer = run(client, WHO, view=view, way=way, **tenant).json()
                assert answer == [[True, "north"] if own else [False, ""]], way
                assert run(client, WHO, view=view, way=way).json() == [[False, ""]]
                for given, seconds in ({}, 20), ({"deadline": 50}, 50):
                    [[limit]] = run(client, LIMIT, view=view, way=way, **given).json()
                    assert 0.7 < limit / 1000 / (100 if way == "replica" else seconds) <= 1, way
                if graph and own:
                    answer = run(client, "SHOW graph_path", view=view, way=way, **tenant)
                    assert answer.json() == [["north"]]
        assert client.get("/fan_out").json() == ["north", "south", "block", "own"]


@pytest.mark.parametrize(
    ("name", "pooler"), [("gunicorn", False), ("uvicorn", False), ("gunicorn", True)]
)
def test_a_streamed_body_sees_what_the_view_saw(migrated, server, name, pooler):
    ask(migrated.dsn, SIGN_IN)
    migrated.database = {"ATOMIC_REQUESTS": True}
    with PgBouncer(server, "transaction") if pooler else nullcontext() as bouncer:
        migrated.dsn = bouncer.dsn_for(migrated.dsn) if pooler else migrated.dsn
        with serving(migrated, name) as client:
            for given in [
                {"settings": NORTH},
                {"block": NORTH},
                {"scope": NORTH},
                {"earlier": SOUTH, "block": NORTH},
                {"earlier": SOUTH, "scope": NORTH},
                {"unused": NORTH, "block": NORTH},
                {"wrapped_in": SOUTH, "block": NORTH},
                {"block": NORTH, "later": SOUTH, "by": "another block"},
                {"block": NORTH, "later": SOUTH, "by": "call"},
                {"block": SOUTH, "later": NORTH, "by": "body"},
                {"unused": SOUTH, "block": NORTH},
                {"unused": SOUTH, "earlier": NORTH},
                {"in_block": NORTH},
                {"sign_in": "SELECT sign_in('north', true)"},
                {"sign_in": "SELECT sign_in('north', false)"},
                {"sign_in": "SET LOCAL app.tenant = north; SET LOCAL ROLE pg_monitor"},
            ]:
                answer = run(client, WHO, view="/sign_in_and_stream", **given)
                assert answer.text == "[(True, 'north')]" * 2, given
                assert run(client, WHO).json() == [[False, ""]]
            answer = run(client, WHO, view="/sign_in_and_stream", unused=SOUTH)
            assert answer.text == "[(False, '')]" * 2
            long = f"SELECT ({LIMIT}) > 400000"
            assert (
                run(client, long, view="/sign_in_and_stream", deadline=500).text == "[(True,)]" * 2
            )
            hidden = "SELECT set_config('app.' || 'tenant', 'north', true)"
            with pytest.raises(httpx.HTTPError):
                run(client, WHO, view="/sign_in_and_stream", sign_in=hidden).raise_for_status()


@pytest.mark.cypher
def test_a_request_s_tasks_share_its_graph(migrated):
    ask(migrated.dsn, "CREATE GRAPH north")
    query = f"SELECT current_setting('graph_path'), ({LIMIT}) > 0"
    with serving(migrated, "uvicorn") as client:
        assert run(client, query, view="/tasks", graph="north").json() == [["north", True]]


def test_what_a_job_in_another_thread_sets_ends_with_the_job(project):
    project.options |= {"deadline": 10, "pool": {"min_size": 1, "max_size": 1}}
    with serving(project, "uvicorn") as client:
        sign_in = "SET app.tenant = north"
        assert run(client, WHO, view="/aside", aside=sign_in).status_code == 200
        answer = run(client, sign_in, WHO, view="/run_async", way="connection")
        assert answer.json() == [[False, ""]]
        assert run(client, sign_in, view="/run_async", way="connection").status_code == 200
        assert run(client, WHO).json() == [[False, ""]]


@pytest.mark.cypher
def test_a_hot_vertex_takes_every_write_under_a_tenant_s_settings(migrated):
    migrated.database = {"ATOMIC_REQUESTS": True}
    ask(migrated.dsn, "SET graph_path = moviekb; CREATE (:counter {n: 0})")
    tenant = json.dumps({"app.tenant": "north"})
    with serving(migrated, "gunicorn") as client, ThreadPoolExecutor(16) as threads:
        queries = ["MATCH (c:counter) SET c.n = c.n + 1"] * 100
        answers = threads.map(lambda q: run(client, q, settings=tenant).status_code, queries)
        assert set(answers) == {200}
    assert ask(migrated.dsn, "SELECT properties FROM moviekb.counter") == {"n": 100}


@pytest.mark.cypher
def test_each_channels_consumer_writes_to_its_own_graph(migrated):
    pytest.importorskip("channels")
    from websockets.sync.client import connect

    def write(socket, tenant):
        for _ in range(10):
            socket.send(tenant)
            assert socket.recv(20) == "written"

    ask(migrated.dsn, "CREATE GRAPH north; CREATE VLABEL note")
    ask(migrated.dsn, "CREATE GRAPH south; CREATE VLABEL note")
    tenants = ["north", "south"] * 2
    with serving(migrated, "channels") as client, ExitStack() as stack:
        client.get("/run")
        url = f"ws://127.0.0.1:{client.base_url.port}"
        sockets = [
            stack.enter_context(connect(f"{url}/{kind}/{tenant}", proxy=None))
            for kind, tenant in zip(["async"] * 2 + ["sync"] * 2, tenants, strict=True)
        ]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(write, sockets, tenants))
    for tenant in "north", "south":
        notes = ask(migrated.dsn, f"SELECT array_agg(properties) FROM {tenant}.note")
        assert notes == [{"tenant": tenant, "setting": tenant}] * 20


def test_a_task_keeps_its_tenant_when_another_has_lost_their_connection(project, server):
    with PgBouncer(server, "transaction") as bouncer:
        project.dsn = bouncer.dsn_for(project.dsn)
        project.run_scenario()


@pytest.mark.cypher
@pytest.mark.parametrize("name", ["wsgi", "asgi"])
def test_a_request_s_task_keeps_what_it_chose_itself(migrated, name):
    ask(migrated.dsn, "CREATE GRAPH north; CREATE GRAPH south; CREATE GRAPH east")
    migrated.run_scenario(name=name)


def test_neither_a_child_task_nor_a_later_choice_takes_the_tenant_from_earlier_code(migrated):
    migrated.run_scenario()
