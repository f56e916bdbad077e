"""What `../../test_migrations.py` runs inside the project."""

import subprocess
import sys

import pytest
from cases.helpers import fetch
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import OperationalError, connection
from django.db.migrations.writer import OperationWriter

from agensgraph_django import operations
from agensgraph_pool import errors


def test_the_stored_form_of_the_operations_stays_the_same():
    for name, arguments in {
        "CreateVertexLabel": {"name": "a", "inherits": ["b"]},
        "CreateEdgeLabel": {"name": "a", "hints": {"b": 1}},
        "CreatePropertyIndex": {"label": "a", "properties": ["b"], "name": "c", "unique": True},
        "CreateUniqueConstraint": {"label": "a", "property": "b", "name": "c"},
        "RunCypher": {"cypher": [("a", [1])], "reverse_cypher": "", "elidable": True},
    }.items():
        text, imports = OperationWriter(getattr(operations, name)(**arguments)).serialize()
        given = "".join(f"{key}={it!r}," for key, it in arguments.items()).replace(" ", "")
        assert "".join(text.split()) == f"agensgraph_django.operations.{name}({given}),"
        assert imports == {"import agensgraph_django.operations"}


def test_bad_arguments_are_refused_when_the_migration_loads():
    with pytest.raises(ValueError, match="63 bytes"):
        operations.CreateVertexLabel("a" * 64)
    with pytest.raises(ValueError, match="at least one"):
        operations.CreatePropertyIndex("a", [], name="b")
    with pytest.raises(TypeError, match="list of strings"):
        operations.RunCypher(("RETURN %s", [1]))
    assert not operations.RunCypher("RETURN 1").reversible


def test_sql_works_before_migrate_and_the_graph_is_picked_up_after_it():
    assert fetch("/run", q="SELECT 1").json() == [[1]]
    with pytest.raises(OperationalError, match=r"manage\.py migrate"):
        connection.execute_query("MATCH (n) RETURN n")
    subprocess.run([sys.executable, "-m", "django", "migrate"], check=True)
    assert connection.execute_query("MATCH (n) RETURN count(n)").records == [(2,)]
    for _ in range(6):
        assert fetch("/run", q="MATCH (n) RETURN count(n)").json() == [[2]]


def test_a_missing_graph_is_not_replaced_by_the_database_s_default():
    with pytest.raises(errors.GraphNotFound, match=r"manage\.py migrate"):
        connection.execute_query("CREATE (:film)")


def test_with_no_graph_configured_a_chosen_one_ends_with_its_block():
    with connection.set_graph("other"):
        connection.execute_query("CREATE (:film)")
    with pytest.raises(errors.GraphNotFound, match="name one in DATABASES"):
        connection.execute_query("MATCH (n) RETURN n")


def test_a_server_that_starts_after_migrate_does_not_ask_for_it(caplog):
    call_command("migrate")
    get_wsgi_application()
    assert "migrate" not in caplog.text
