"""What `../../test_migrate_graphs.py` runs inside the project."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from box.models import Ticket
from cases.helpers import fetch
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import (
    IntegrityError,
    InternalError,
    OperationalError,
    connection,
    transaction,
)

from agensgraph_django import operations as graph
from agensgraph_django.graphs import known_graphs, migrate_graphs
from agensgraph_pool import errors
from agensgraph_pool.http import answer_for


def test_the_command_makes_graphs_and_later_brings_the_known_ones_up_to_date():
    call_command("migrate")
    connection.execute_query("DROP GRAPH by_hand CASCADE")
    call_command("migrate_graphs")
    call_command("migrate_graphs")
    assert known_graphs() == ["Odd-%s", "north"]
    with pytest.raises(errors.GraphNotFound, match="set_graph"):
        connection.execute_query("MATCH (n) RETURN n")


def test_pg_dump_keeps_what_each_graph_has_had(given):
    assert connection.execute_query(given["halls"]).records == [(1,)]


def test_several_at_once_run_each_step_once():
    with ThreadPoolExecutor(4) as threads:
        ran = [name for it in threads.map(migrate_graphs, ["north"] * 4) for name in it["north"]]
    assert sorted(ran) == ["box.0002_graph", "extra.0001_index"], ran


def test_a_view_makes_a_tenant_in_its_own_transaction():
    assert fetch("/sign_up/north", q="SELECT 1 / 0").status_code == 500
    assert known_graphs() == []
    assert fetch("/sign_up/north", q="SHOW graph_path").json() == [[""]]
    assert fetch("/run", graph="north", q="MATCH (h:hall) RETURN count(h)").json() == [[1]]
    for bad, error in [("public", ImproperlyConfigured), ("", ValueError), (["a"], TypeError)]:
        with pytest.raises(error):
            migrate_graphs(bad)
    for stray in "north\r", " north", "north # live":
        with pytest.raises(ValueError, match="remove the quotes"):
            migrate_graphs(stray)
    connection.settings_dict["OPTIONS"]["graph"] = "north"
    with pytest.raises(ValueError, match="the configured graph"):
        migrate_graphs("north")


def test_the_loser_of_two_sign_ups_with_an_older_snapshot_gets_a_conflict():
    with pytest.raises(OperationalError, match="just created") as raised, transaction.atomic():
        Ticket.objects.count()
        ThreadPoolExecutor().submit(migrate_graphs, "north").result()
        migrate_graphs("north")
    assert answer_for(raised.value.__cause__, may_have_committed=False).status == 503
    with transaction.atomic():
        assert migrate_graphs("north") == {"north": []}


def test_an_owner_who_is_refused_a_constraint_is_told_of_an_index_that_works():
    def run(operation):
        with connection.schema_editor() as editor:
            operation.database_forwards("box", editor, None, None)

    database = connection.settings_dict["NAME"]
    connection.execute_query(f'GRANT CREATE ON DATABASE "{database}" TO pg_monitor')
    connection.set_settings({"role": "pg_monitor"})
    connection.execute_query("CREATE GRAPH north")
    connection.set_graph("north")
    run(graph.CreateVertexLabel("person"))
    with pytest.raises(InternalError, match="only a superuser") as raised:
        run(graph.CreateUniqueConstraint("person", "name", name="one_name"))
    raised.match(r"use CreatePropertyIndex\('person', 'name', name='one_name', unique=True\)")
    run(graph.CreatePropertyIndex("person", "name", name="one_name", unique=True))
    with pytest.raises(IntegrityError):
        connection.execute_query("CREATE (:person {name: 'Ada'}), (:person {name: 'Ada'})")


def test_a_graph_chosen_for_a_block_that_is_rolled_back_does_not_outlast_it():
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        migrate_graphs("north")
        with connection.set_graph("north"):
            connection.execute_query("CREATE (:hall)")
            raise ZeroDivisionError
    assert Ticket.objects.count() == 0
