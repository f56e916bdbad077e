"""What `../../test_queries.py` runs inside the project."""

from box.models import Ticket
from cases.helpers import fetch, value
from django.conf import settings
from django.db import connection, transaction
from psycopg.conninfo import conninfo_to_dict

from agensgraph_pool.testing import Proxy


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
