"""Every test finds the database clean and dirties it, under both runners."""

from urllib.request import ProxyHandler, build_opener

from box.models import Ticket
from django.conf import settings
from django.db import connection, connections
from django.test import LiveServerTestCase, SimpleTestCase, TestCase, TransactionTestCase

from cases.helpers import value


class Dirties:
    databases = frozenset({"default", "replica"})

    def test_first(self):
        for alias in connections:
            assert value("SELECT current_database()", using=alias).startswith("test_")
        assert Ticket.objects.count() == 0
        Ticket.objects.create(seat=1)
        if settings.GRAPH:
            assert connection.execute_query("MATCH (f:film) RETURN f").records == []
            connection.execute_query("CREATE (:film)-[:next_to]->(:film)")

    def test_second(self):
        self.test_first()


class InATransaction(Dirties, TestCase):
    def test_a_request_leaves_the_test_its_borrow_and_no_deadline(self):
        Ticket.objects.create(seat=1)
        response = self.client.get("/run", {"deadline": 20, "q": "SELECT seat FROM box_ticket"})
        assert response.json() == [[1]]
        assert value("SHOW statement_timeout") == "0"


class Flushed(Dirties, TransactionTestCase):
    pass


class Live(Dirties, LiveServerTestCase):
    def test_the_server_sees_the_test_database(self):
        url = f"{self.live_server_url}/run?q=SELECT+current_database()"
        with build_opener(ProxyHandler({})).open(url) as response:
            assert response.read().startswith(b'[["test_')


class WithoutADatabase(SimpleTestCase):
    def test_cypher_is_forbidden_like_any_query(self):
        with self.assertRaisesRegex((AssertionError, RuntimeError), "not allowed"):
            connection.execute_query("SELECT 1")
