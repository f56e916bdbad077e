import pytest

from tests.driving import ask


def test_a_router_reads_from_a_standby(restartable, own_server):
    standby = own_server.standby()
    restartable.settings = {
        "REPLICA": {"PORT": standby.port},
        "DATABASE_ROUTERS": ["box.routers.ReadFromReplica"],
    }
    restartable.run_scenario()


@pytest.mark.cypher
def test_a_mirror_follows_its_primary_unless_it_is_given_a_tenant(migrated):
    ask(migrated.dsn, "CREATE GRAPH north; GRANT SELECT ON box_ticket TO pg_monitor")
    migrated.settings["DATABASE_ROUTERS"] = ["box.routers.ReadFromReplica"]
    migrated.run_scenario()


def test_an_alias_that_is_no_mirror_gets_no_tenant(project):
    project.settings["REPLICA"] = {"TEST": {}}
    project.run_scenario()
