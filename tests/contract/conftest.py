import pkgutil

import pytest

from .adapters import ADAPTERS, DJANGO
from .database import Database
from .sites import Options

collect_ignore = ["test_django.py"] if ADAPTERS is DJANGO else []

SITES = {
    "fastapi": "on_starlette:FastAPISite",
    "fastapi-def": "on_starlette:FastAPIDefSite",
    "starlette": "on_starlette:StarletteSite",
    "litestar": "on_litestar:LitestarSite",
    "flask": "on_flask:FlaskSite",
    "django-wsgi": "on_django:DjangoWsgiSite",
    "django-asgi": "on_django:DjangoAsgiSite",
}


def pytest_collection_modifyitems(items):
    """A scenario that applies to none of this process's adapters is no skipped test."""
    items[:] = [
        item
        for item in items
        if item.path.parent.name != "contract"
        or not any("empty parameter set" in it.kwargs["reason"] for it in item.iter_markers("skip"))
    ]


@pytest.fixture(scope="session")
def database(server):
    database = Database(server)
    yield database
    database.close()
    server.drop_database(database.dsn)


@pytest.fixture(scope="module")
def sites():
    """A module's scenarios share their applications and pools."""
    made = {}
    yield made
    for site in made.values():
        site.close()


@pytest.fixture
def make_site(adapter, database, sites):
    """No scenario may leave a connection lent."""
    if adapter == "litestar":
        pytest.importorskip("litestar")
    used = set()

    def make(**options):
        used.add(key := (adapter, Options(**options)))
        if key not in sites:
            sites[key] = pkgutil.resolve_name(f"{__package__}.{SITES[adapter]}")(database, key[1])
        return sites[key]

    yield make
    leaking = [sites.pop(key) for key in used if key in sites and sites[key].pool.connections_lent]
    for site in leaking:
        site.close()
    database.clear()
    assert not leaking


@pytest.fixture
def site(make_site):
    return make_site()
