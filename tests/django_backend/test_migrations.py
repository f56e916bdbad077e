import pytest

from tests.driving import ask

LABELS = "SELECT array_agg(labname::text ORDER BY labname) FROM ag_label WHERE labid > 2"


@pytest.mark.cypher
def test_the_operations_apply_and_reverse(migrated):
    assert ask(migrated.dsn, LABELS) == ["hall", "next_to", "place"]
    indexes = "SELECT count(*) FROM pg_indexes WHERE indexname IN ('hall_size', 'hall_name')"
    assert ask(migrated.dsn, indexes) == 2
    assert ask(migrated.dsn, "SELECT properties FROM moviekb.hall") == {"name": "C:\\new 100%"}
    migrated.manage("migrate", "box", "0001")
    assert ask(migrated.dsn, LABELS) is None


@pytest.mark.cypher
def test_sqlmigrate_prints_the_operations_and_runs_none(project):
    printed = project.manage("sqlmigrate", "box", "0002")
    assert 'CREATE VLABEL IF NOT EXISTS "hall" INHERITS ("place");' in printed
    assert 'CREATE PROPERTY INDEX "hall_size" ON "hall" ("floor", "seats");' in printed
    assert 'CREATE CONSTRAINT "hall_name" ON "hall" ASSERT "name" IS UNIQUE;' in printed
    assert "CREATE (:hall %s)-[:next_to]->(:place);" in printed
    assert 'DROP ELABEL "next_to" CASCADE;' in project.manage(
        "sqlmigrate", "box", "0002", "--backwards"
    )
    assert ask(project.dsn, "SELECT count(*) FROM ag_graph") == 0


def test_the_stored_form_of_the_operations_stays_the_same(project):
    project.run_scenario()


def test_bad_arguments_are_refused_when_the_migration_loads(project):
    project.run_scenario()


@pytest.mark.cypher
def test_sql_works_before_migrate_and_the_graph_is_picked_up_after_it(project):
    project.run_scenario()


@pytest.mark.cypher
def test_a_server_that_starts_after_migrate_does_not_ask_for_it(project):
    project.run_scenario()


@pytest.mark.cypher
def test_a_missing_graph_is_not_replaced_by_the_database_s_default(project):
    name = ask(project.dsn, "SELECT current_database()")
    ask(project.dsn, f'CREATE GRAPH other; ALTER DATABASE "{name}" SET graph_path = other')
    project.run_scenario()


@pytest.mark.cypher
def test_with_no_graph_configured_a_chosen_one_ends_with_its_block(project):
    project.options = {}
    ask(project.dsn, "CREATE GRAPH other")
    project.run_scenario()


@pytest.mark.cypher
def test_migrate_takes_the_graph_s_name_exactly_and_flush_empties_it(project):
    project.options["graph"] = name = "Select-Films"
    project.manage("migrate")
    assert ask(project.dsn, "SELECT graphname FROM ag_graph") == name
    vertices = 'SELECT count(*) FROM "Select-Films".ag_vertex'
    assert ask(project.dsn, vertices) == 2
    project.manage("flush", "--noinput")
    assert ask(project.dsn, vertices) == 0


@pytest.mark.cypher
def test_a_graph_that_would_take_the_place_of_the_tables_schema_is_not_made(project):
    for name in "public", ask(project.dsn, "SELECT current_user"):
        project.options["graph"] = name
        assert "cannot be named" in project.manage("migrate", fails=True)
    assert ask(project.dsn, "SELECT count(*) FROM ag_graph") == 0


@pytest.mark.cypher
@pytest.mark.parametrize("name", ["shop\r", "shop ", "'shop'"])
def test_migrate_refuses_a_name_that_an_environment_file_has_spoiled(project, name):
    project.options["graph"] = name
    assert 'OPTIONS["graph"]' in project.manage("migrate", "--skip-checks", fails=True)
    assert ask(project.dsn, "SELECT count(*) FROM ag_graph") == 0
