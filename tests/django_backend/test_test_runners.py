import pytest

from tests.driving import ask


@pytest.mark.parametrize(
    "runner", ["test", "test --parallel=2", "test --keepdb", "pytest", "pytest -n2"]
)
def test_tests_start_clean_and_never_touch_the_real_database(migrated, graph, runner):
    output = migrated.python("run_tests.py", *runner.split())
    assert "Ran 9 tests" in output or "9 passed" in output
    assert ask(migrated.dsn, "SELECT array_agg(seat) FROM box_ticket") == [99]
    if graph:
        assert ask(migrated.dsn, "SELECT count(*) FROM moviekb.ag_vertex") == 2


@pytest.mark.cypher
def test_serialized_rollback_restores_what_migrations_put_in_the_graph(project):
    assert "Ran 2 tests" in project.manage("test", "cases.rollback_cases")


@pytest.mark.cypher
def test_a_test_s_graph_and_deadline_end_with_it(project):
    assert "Ran 7 tests" in project.manage("test", "cases.scope_cases")
