import os
import shutil
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.django_backend.conftest import PROJECT
from tests.driving import ask
from tests.tools import page_runner

pytestmark = pytest.mark.cypher

HALLS = "SELECT count(*) FROM {}.hall"
INDEXES = "SELECT array_agg(indexname::text ORDER BY 1) FROM pg_indexes WHERE schemaname = %s AND "
INDEXES += "indexname !~ '_(pkey|idx)$'"


@pytest.fixture
def tenants(project, tmp_path):
    """A project with no graph of its own, and an app whose migrations a test adds."""
    (tmp_path / "extra/migrations").mkdir(parents=True)
    (tmp_path / "extra/migrations/__init__.py").touch()

    def add_migration(name):
        shutil.copy(PROJECT / f"later_migrations/{name}.py", tmp_path / "extra/migrations")

    project.path.append(str(tmp_path))
    project.options = {}
    apps = ["agensgraph_django", "django.contrib.postgres", "box", "extra"]
    project.settings = {"INSTALLED_APPS": apps, "GRAPH": True}
    project.add_migration = add_migration
    project.manage("migrate")
    return project


def test_the_command_makes_graphs_and_later_brings_the_known_ones_up_to_date(tenants):
    ask(tenants.dsn, "CREATE GRAPH by_hand; CREATE GRAPH unrelated")
    odd = "Odd-%s"
    assert "north: box.0002_graph" in tenants.manage("migrate_graphs", "north", "by_hand", odd)
    assert sorted(ask(tenants.dsn, INDEXES, ["by_hand"])) == ["hall_name", "hall_size"]
    tenants.add_migration("0001_total")
    tenants.run_scenario()
    assert ask(tenants.dsn, HALLS.format("north")) == 1
    assert ask(tenants.dsn, "SELECT array_agg(properties) FROM north.total") == [{"sold": 0}]
    assert ask(tenants.dsn, "SELECT count(*) FROM unrelated.ag_vertex") == 0


@pytest.mark.parametrize("atomic", [True, False])
def test_a_failure_part_way_spares_other_graphs_and_can_be_run_again(tenants, atomic):
    tenants.manage("migrate_graphs", "north", "south")
    ask(tenants.dsn, "SET graph_path = north; CREATE (:hall {code: 1}), (:hall {code: 1})")
    tenants.settings["ATOMIC_MIGRATION"] = atomic
    tenants.add_migration("0001_code")
    output = tenants.manage("migrate_graphs", fails=True)
    assert "on the graph 'north'" in output
    assert "south: extra.0001_code" in output
    ask(tenants.dsn, "SET graph_path = north; MATCH (h:hall {code: 1}) DELETE h")
    assert "south: up to date" in tenants.manage("migrate_graphs")
    assert ask(tenants.dsn, "SELECT count(*) FROM north.mark") == 1
    assert "hall_code" in ask(tenants.dsn, INDEXES, ["north"])


def test_pg_dump_keeps_what_each_graph_has_had(tenants, server):
    tenants.manage("migrate_graphs", "north")
    dump = subprocess.check_output([server.programs / "pg_dump", tenants.dsn])
    tenants.dsn = server.create_database()
    subprocess.run([server.programs / "psql", "-q", tenants.dsn], input=dump, check=True)
    assert tenants.manage("migrate_graphs") == "north: up to date\n"
    halls = "SET graph_path = north; MATCH (h:hall) RETURN count(h)"
    tenants.run_scenario(halls=halls)
    server.drop_database(tenants.dsn)


def test_several_at_once_run_each_step_once(tenants):
    tenants.options["isolation_level"] = 3
    tenants.add_migration("0001_index")
    tenants.run_scenario()
    assert ask(tenants.dsn, HALLS.format("north")) == 1


def test_a_squashed_migration_is_finished_by_its_parts(tenants):
    tenants.add_migration("0001_mark")
    tenants.manage("migrate_graphs", "north")
    tenants.add_migration("0002_mark")
    tenants.add_migration("0001_squashed")
    tenants.manage("migrate_graphs", "north", "south", "north", "south")
    for graph in "north", "south":
        assert ask(tenants.dsn, f"SELECT count(*) FROM {graph}.mark") == 2


def test_a_view_makes_a_tenant_in_its_own_transaction(tenants):
    tenants.database = {"ATOMIC_REQUESTS": True}
    tenants.run_scenario()


def test_a_python_error_in_one_graph_spares_the_others(tenants):
    tenants.manage("migrate_graphs", "north", "south")
    ask(tenants.dsn, "SET graph_path = north; MATCH (h:hall) DETACH DELETE h")
    tenants.add_migration("0001_first_hall")
    output = tenants.manage("migrate_graphs", fails=True)
    assert "IndexError" in output
    assert "south: extra.0001_first_hall" in output
    assert "not up to date: north." in output


def test_the_loser_of_two_sign_ups_with_an_older_snapshot_gets_a_conflict(tenants):
    tenants.options["isolation_level"] = 3
    tenants.run_scenario()


def test_an_owner_who_is_refused_a_constraint_is_told_of_an_index_that_works(tenants):
    tenants.run_scenario()


def test_the_manual_s_tenants_need_no_superuser(project, tmp_path):
    database = conninfo_to_dict(project.dsn)["dbname"]
    owner = f"owner_{uuid4().hex}"
    ask(project.dsn, f"CREATE ROLE {owner} LOGIN CREATEROLE")
    ask(project.dsn, f'ALTER DATABASE "{database}" OWNER TO {owner}')
    page = (Path(__file__).parents[2] / "docs/django.md").read_text()
    more = Path(__file__).with_name("after_the_manual.py").read_text()
    # Roles are the whole server's, and another test runs the page too.
    copy = tmp_path / "django.md"
    copy.write_text(f"{page}\n```python\n{more}```\n".replace("staff_", f"{owner}_"))
    env = {**os.environ, "AGENSGRAPH_DSN": make_conninfo(project.dsn, user=owner)}
    subprocess.run([sys.executable, "-P", page_runner.__file__, copy], env=env, check=True)


def test_a_graph_chosen_for_a_block_that_is_rolled_back_does_not_outlast_it(tenants):
    tenants.run_scenario()
