"""GeoDjango, on Debian's PostgreSQL: the PostGIS package is built for no other server."""

from pathlib import Path

import pytest

from agensgraph_pool.testing import Server
from tests.django_backend.conftest import Project


@pytest.fixture(scope="module")
def postgis_server():
    for control in Path("/usr/share/postgresql").glob("*/extension/postgis.control"):
        with Server(programs=f"/usr/lib/postgresql/{control.parents[1].name}/bin") as server:
            yield server
        return
    pytest.skip("PostGIS is not installed: run `make test-programs`")


def test_geodjango_s_models_migrate_and_query(postgis_server):
    project = Project(postgis_server.create_database(), graph=None)
    project.database = {"ENGINE": "agensgraph_django.postgis"}
    project.settings = {"INSTALLED_APPS": ["django.contrib.gis", "atlas"]}
    assert "Ran 2 tests" in project.manage("test", "cases.postgis_cases")
