import pytest

from agensgraph_pool.testing import PgBouncer

CASES = ["orm", pytest.param("cypher", marks=pytest.mark.cypher)]


@pytest.mark.parametrize("cases", CASES)
@pytest.mark.parametrize("server_side_binding", ["false", "true"])
def test_the_cases_pass_with_either_binding(project, cases, server_side_binding):
    project.options["server_side_binding"] = server_side_binding
    assert " passed" in project.pytest(f"cases/{cases}_cases.py")


@pytest.mark.parametrize("cases", CASES)
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_the_cases_pass_through_pgbouncer(project, server, cases, mode):
    project.options["pool"] = {"pooler": mode}
    with PgBouncer(server, mode) as bouncer:
        project.dsn = bouncer.dsn_for(project.dsn)
        # PgBouncer keeps its connections, so the test database cannot be dropped through it.
        assert " passed" in project.pytest(f"cases/{cases}_cases.py", "--reuse-db")


def test_the_stock_options_hold_on_every_borrow(migrated):
    migrated.options |= {"assume_role": "pg_monitor", "isolation_level": "4"}
    migrated.database = {"TIME_ZONE": "Asia/Seoul"}
    migrated.script("""
        for _ in range(3):
            with transaction.atomic():
                assert value("SHOW transaction_isolation") == "serializable"
            assert value("SELECT current_user") == "pg_monitor"
            assert value("SHOW TimeZone") == value("SELECT now()").tzinfo.key == "Asia/Seoul"
            connection.execute_query("RESET ROLE; SET TimeZone = 'UTC'")
            connection.close()
    """)


def test_a_time_is_read_as_the_same_instant_whatever_zone_the_server_reports(project, server):
    project.database = {"TIME_ZONE": "Asia/Seoul"}
    with PgBouncer(server, "transaction") as bouncer:
        project.dsn = bouncer.dsn_for(project.dsn)
        project.script("""
            query = "SELECT '2024-01-01 00:00Z'::timestamptz"
            assert value(query).isoformat() == "2024-01-01T09:00:00+09:00"
            connection.set_settings({"TimeZone": "America/Lima"})
            assert value(query).isoformat() == "2024-01-01T09:00:00+09:00"
        """)


def test_without_autocommit_nothing_is_stored_until_the_commit(migrated):
    migrated.database = {"AUTOCOMMIT": "false"}
    migrated.script("""
        Ticket.objects.create(seat=1)
        connection.close()
        Ticket.objects.create(seat=2)
        transaction.commit()
        connection.close()
        assert Ticket.objects.get().seat == 2
    """)


def test_the_admin_adds_and_lists_rows(project):
    contrib = ["admin", "auth", "contenttypes", "sessions", "messages"]
    project.settings = {
        "INSTALLED_APPS": [*(f"django.contrib.{name}" for name in contrib), "box"],
        "MIDDLEWARE": [
            "agensgraph_django.middleware.PoolMiddleware",
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
        ],
        "TEMPLATES": [
            {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
        ],
    }
    project.script("""
        from box.views import path, urlpatterns
        from django.contrib import admin
        from django.contrib.auth.models import User
        from django.core.management import call_command
        from django.test import Client

        urlpatterns.append(path("admin/", admin.site.urls))
        call_command("migrate", verbosity=0)
        client = Client()
        client.force_login(User.objects.create_superuser("root"))
        assert client.post("/admin/auth/group/add/", {"name": "ushers"}).status_code == 302
        assert b"ushers" in client.get("/admin/auth/group/?q=ush").content
    """)


def test_a_router_reads_from_a_standby(restartable, own_server):
    standby = own_server.standby()
    restartable.settings = {
        "REPLICA": {"PORT": standby.port},
        "DATABASE_ROUTERS": ["box.routers.ReadFromReplica"],
    }
    restartable.script("""
        Ticket.objects.create(seat=1)
        eventually(Ticket.objects.exists)
        assert Ticket.objects.get()._state.db == "replica"
        assert value("SELECT pg_is_in_recovery()", using="replica")
        assert connections["replica"].pool is not connection.pool
    """)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_request_that_reads_takes_one_round_trip(migrated, atomic):
    migrated.database = {"ATOMIC_REQUESTS": atomic}
    migrated.script("""
        from django.conf import settings
        from psycopg.conninfo import conninfo_to_dict
        from agensgraph_pool.testing import Proxy

        with Proxy(settings.DSN, delay=0.001) as proxy:
            connection.settings_dict["PORT"] = conninfo_to_dict(proxy.dsn)["port"]
            tenant = {"q": "SELECT 1", "settings": '{"app.tenant": "north"}'}
            for path, params in ("/tickets", {}), ("/run", tenant):
                trips = []
                for _ in range(15):
                    before = proxy.round_trips
                    assert fetch(path, **params).status_code == 200
                    trips.append(proxy.round_trips - before)
                assert sorted(trips)[-4] == 1, trips  # A stalled machine lets a connection rest.
            connection.close_pool()
    """)
