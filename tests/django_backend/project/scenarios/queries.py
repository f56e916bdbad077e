"""What `../../test_queries.py` runs inside the project."""

from box.models import Ticket
from box.views import path, urlpatterns
from cases.helpers import fetch, value
from django.conf import settings
from django.contrib import admin
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, connections, transaction
from django.test import Client
from psycopg.conninfo import conninfo_to_dict

from agensgraph_pool.testing import Proxy
from tests.driving import eventually


def test_the_stock_options_hold_on_every_borrow():
    for _ in range(3):
        with transaction.atomic():
            assert value("SHOW transaction_isolation") == "serializable"
        assert value("SELECT current_user") == "pg_monitor"
        assert value("SHOW TimeZone") == value("SELECT now()").tzinfo.key == "Asia/Seoul"
        connection.execute_query("RESET ROLE; SET TimeZone = 'UTC'")
        connection.close()


def test_a_time_is_read_as_the_same_instant_whatever_zone_the_server_reports():
    query = "SELECT '2024-01-01 00:00Z'::timestamptz"
    assert value(query).isoformat() == "2024-01-01T09:00:00+09:00"
    connection.set_settings({"TimeZone": "America/Lima"})
    assert value(query).isoformat() == "2024-01-01T09:00:00+09:00"


def test_without_autocommit_nothing_is_stored_until_the_commit():
    Ticket.objects.create(seat=1)
    connection.close()
    Ticket.objects.create(seat=2)
    transaction.commit()
    connection.close()
    assert Ticket.objects.get().seat == 2


def test_the_admin_adds_and_lists_rows():
    urlpatterns.append(path("admin/", admin.site.urls))
    call_command("migrate", verbosity=0)
    client = Client()
    client.force_login(User.objects.create_superuser("root"))
    assert client.post("/admin/auth/group/add/", {"name": "ushers"}).status_code == 302
    assert b"ushers" in client.get("/admin/auth/group/?q=ush").content


def test_a_router_reads_from_a_standby():
    Ticket.objects.create(seat=1)
    eventually(Ticket.objects.exists)
    assert Ticket.objects.get()._state.db == "replica"
    assert value("SELECT pg_is_in_recovery()", using="replica")
    assert connections["replica"].pool is not connection.pool


def test_a_request_that_reads_takes_one_round_trip():
    with Proxy(settings.DSN, delay=0.001) as proxy:
        connection.settings_dict["PORT"] = conninfo_to_dict(proxy.dsn)["port"]
        tenant = {"q": "SELECT 1", "settings": '{"app.tenant": "north"}'}
        for url, params in ("/tickets", {}), ("/run", tenant):
            trips = []
            for _ in range(15):
                before = proxy.round_trips
                assert fetch(url, **params).status_code == 200
                trips.append(proxy.round_trips - before)
            assert sorted(trips)[-4] == 1, trips  # A stalled machine lets a connection rest.
        connection.close_pool()
