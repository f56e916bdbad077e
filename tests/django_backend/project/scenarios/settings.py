"""What `../../test_settings.py` runs inside the project."""

import agensgraph
import pytest
from cases.helpers import fetch, value
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from tests.driving import backends, eventually


def test_settings_from_the_environment_work(given):
    assert fetch("/run", q="SELECT 1").json() == [[1]]
    assert (connection.pool.min_size, connection.pool.max_size) == given["sizes"]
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
    connection.settings_dict["OPTIONS"]["pool"] = {"connection_class": agensgraph.Connection}
    with pytest.raises(ImproperlyConfigured, match="replaces the adapters"):
        value("SELECT 1")
