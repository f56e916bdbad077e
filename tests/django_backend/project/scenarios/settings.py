"""What `../../test_settings.py` runs inside the project."""

import pytest
from cases.helpers import fetch, value
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connection

from tests.driving import backends, eventually


def test_settings_from_the_environment_work(given):
    assert fetch("/run", q="SELECT 1").json() == [[1]]
    assert [connection.pool.min_size, connection.pool.max_size] == given["sizes"]
    assert connection.settings_dict["ATOMIC_REQUESTS"] is False


def test_a_configure_hook_runs_beside_django_s_own():
    def hook(conn):
        conn.execute("SET work_mem = '7MB'")

    connection.settings_dict["OPTIONS"]["pool"] = {"configure": hook}
    assert (value("SHOW work_mem"), value("SHOW TimeZone")) == ("7MB", "UTC")


def test_old_pools_are_closed_when_the_settings_keep_changing():
    for number in range(10):
        connection.settings_dict["OPTIONS"]["application_name"] = str(number)
        assert value("SHOW application_name") == str(number)
        connection.close()
    eventually(lambda: backends(settings.DSN, "application_name < '6'") == 0)


def test_a_connection_class_that_would_change_the_orm_s_values_is_refused():
    official = pytest.importorskip("agensgraph").Connection
    connection.settings_dict["OPTIONS"]["pool"] = {"connection_class": official}
    with pytest.raises(ImproperlyConfigured, match="replaces the adapters"):
        value("SELECT 1")


def test_the_middleware_shows_a_wrong_setting_at_startup():
    with pytest.raises(OperationalError, match='database "no_such_database" does not exist'):
        get_asgi_application()
