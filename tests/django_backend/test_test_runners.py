import pytest

from tests.driving import ask

CASES = "cases.isolation_cases"
FILE = "cases/isolation_cases.py"
# The pools of both aliases are open on the real database, with borrows held, before the run.
USED_EARLIER = """
from django.core.management import call_command
Ticket.objects.create(seat=99)
Ticket.objects.using("replica").get()
"""


@pytest.mark.parametrize(
    "run",
    [
        f"call_command('test', {CASES!r})",
        f"call_command('test', {CASES!r}, parallel=2)",
        f"for _ in range(2): call_command('test', {CASES!r}, keepdb=True)",
        f"assert pytest.main(['-p', 'no:cacheprovider', {FILE!r}]) == 0",
        f"assert pytest.main(['-p', 'no:cacheprovider', '-n2', {FILE!r}]) == 0",
    ],
    ids=["test", "parallel", "keepdb", "pytest", "xdist"],
)
def test_tests_start_clean_and_never_touch_the_real_database(migrated, graph, run):
    output = migrated.script(USED_EARLIER + run)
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
