import pytest

from agensgraph_pool.testing import PgBouncer

CASES = ["orm", pytest.param("cypher", marks=pytest.mark.cypher)]


@pytest.mark.parametrize("cases", CASES)
@pytest.mark.parametrize("server_side_binding", ["false", "true"])
def test_the_cases_pass_with_either_binding(project, cases, server_side_binding):
    project.options["server_side_binding"] = server_side_binding
    assert " passed" in project.pytest(f"cases/{cases}_cases.py")


@pytest.mark.parametrize("cases", CASES)
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_the_cases_pass_through_pgbouncer(project, server, cases, mode):
    project.options["pool"] = {"pooler": mode}
    with PgBouncer(server, mode) as bouncer:
        project.dsn = bouncer.dsn_for(project.dsn)
        # PgBouncer keeps its connections, so the test database cannot be dropped through it.
        assert " passed" in project.pytest(f"cases/{cases}_cases.py", "--reuse-db")


def test_the_stock_options_hold_on_every_borrow(migrated):
    migrated.options |= {"assume_role": "pg_monitor", "isolation_level": "4"}
    migrated.database = {"TIME_ZONE": "Asia/Seoul"}
    migrated.run_scenario()


def test_a_time_is_read_as_the_same_instant_whatever_zone_the_server_reports(project, server):
    project.database = {"TIME_ZONE": "Asia/Seoul"}
    with PgBouncer(server, "transaction") as bouncer:
        project.dsn = bouncer.dsn_for(project.dsn)
        project.run_scenario()


def test_without_autocommit_nothing_is_stored_until_the_commit(migrated):
    migrated.database = {"AUTOCOMMIT": "false"}
    migrated.run_scenario()


@pytest.mark.parametrize("atomic", [False, True])
def test_a_request_that_reads_takes_one_round_trip(migrated, atomic):
    migrated.database = {"ATOMIC_REQUESTS": atomic}
    migrated.run_scenario()


def test_atomic_hides_no_lost_write(project):
    assert " passed" in project.pytest("cases/atomic_cases.py")
