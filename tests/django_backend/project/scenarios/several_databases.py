"""What `../../test_several_databases.py` runs inside the project."""

from box.models import Ticket
from box.views import path, urlpatterns
from cases.helpers import fetch, value
from django.db import connection, connections
from django.db.models.expressions import RawSQL
from django.http import JsonResponse

from tests.driving import eventually


def test_a_router_reads_from_a_standby():
    Ticket.objects.create(seat=1)
    eventually(Ticket.objects.exists)
    assert Ticket.objects.get()._state.db == "replica"
    assert value("SELECT pg_is_in_recovery()", using="replica")
    assert connections["replica"].pool is not connection.pool


def test_a_mirror_follows_its_primary_unless_it_is_given_a_tenant():
    def reader():
        who = RawSQL("current_user = 'pg_monitor'", []), RawSQL("current_setting('graph_path')", [])
        return Ticket.objects.values_list(*who).get()

    def view(request):
        connection.set_graph("north")
        connection.set_settings({"role": "pg_monitor"})
        seen = [reader()]
        with connections["replica"].set_graph("moviekb"):
            seen += [reader(), value("SHOW graph_path")]
        return JsonResponse([*seen, reader()], safe=False)

    Ticket.objects.create(seat=1)
    urlpatterns.append(path("", view))
    for _ in range(2):  # At first the replica has no pool yet.
        assert fetch("/").json() == [[True, "north"], [True, "moviekb"], "north", [True, "north"]]
    assert reader() == (False, "moviekb")


def test_an_alias_that_is_no_mirror_gets_no_tenant():
    connection.set_settings({"role": "pg_monitor"})
    assert value("SELECT current_user") == "pg_monitor"
    assert value("SELECT current_user", using="replica") != "pg_monitor"
