"""Whatever hooks Django's cursor sees `execute_query`."""

import pytest

from tests.driving import ask


@pytest.mark.parametrize("limit", [False, True])
def test_django_tenants_sets_its_schema_for_execute_query_on_one_pool(project, limit):
    pytest.importorskip("django_tenants")
    for schema in "north", "south":
        ask(project.dsn, f"CREATE SCHEMA {schema} CREATE VIEW who AS SELECT text '{schema}'")
    project.options = {}
    project.database = {"ENGINE": "django_tenants.postgresql_backend"}
    project.settings = {
        "ORIGINAL_BACKEND": "agensgraph_django",
        "TENANT_LIMIT_SET_CALLS": limit,
        "INSTALLED_APPS": ["django.contrib.contenttypes", "box"],
    }
    project.run_scenario()


@pytest.mark.cypher
@pytest.mark.parametrize("server_side_binding", [False, True])
def test_the_debug_toolbar_lists_cypher(migrated, server_side_binding):
    pytest.importorskip("debug_toolbar")
    migrated.options["server_side_binding"] = server_side_binding
    migrated.settings = {
        "DEBUG": True,
        "INSTALLED_APPS": ["django.contrib.staticfiles", "debug_toolbar", "box"],
    }
    migrated.run_scenario()


def test_a_literal_in_a_composed_query_stays_out_of_traces(project):
    project.run_scenario()
