import pytest

from tests.driving import KEEPING, Pools


@pytest.fixture(params=KEEPING)
def pools(request):
    pools = Pools(request.param)
    yield pools
    pools.close()


@pytest.fixture
def driver(monkeypatch):
    """The official driver, which would refuse a server before 2.17."""
    driver = pytest.importorskip("agensgraph")
    monkeypatch.setattr(driver.capabilities, "MINIMUM_VERSION", (2, 15))
    return driver
