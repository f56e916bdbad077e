"""What `../../test_requests.py` runs inside the project."""

from asgiref.sync import async_to_sync
from cases.helpers import value
from django.db import connection
from django.test import AsyncClient


def test_a_job_in_another_thread_works_on_the_graph_of_its_request():
    connection.execute_query("CREATE GRAPH tenant")


def test_the_graph_and_deadline_of_an_async_client_request_end_with_it():
    connection.execute_query("CREATE GRAPH tenant")
    get = async_to_sync(AsyncClient().get)
    assert get("/run_async", {"graph": "tenant", "q": "SELECT 1"}).status_code == 200
    assert (value("SHOW graph_path"), value("SHOW statement_timeout")) == ("moviekb", "0")
