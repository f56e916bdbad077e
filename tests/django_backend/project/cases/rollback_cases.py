from django.db import connection
from django.test import TransactionTestCase


class Restored(TransactionTestCase):
    serialized_rollback = True

    def test_first(self):
        found = connection.execute_query("MATCH (h:hall)-[:next_to]->(:place) RETURN h.name")
        assert found.records == [("C:\\new 100%",)]
        assert connection.execute_query("MATCH (n) RETURN count(n)").records == [(2,)]
        connection.execute_query("CREATE (:hall {name: 'new'})")

    def test_second(self):
        self.test_first()
