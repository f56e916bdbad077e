from math import inf

from django.db import connection
from django.test import TestCase

from cases.helpers import value


def move_to(graph):
    connection.execute_query(f"CREATE GRAPH {graph}")
    connection.set_graph(graph)


class First(TestCase):
    @classmethod
    def setUpTestData(cls):
        move_to("for_the_class")

    def test_one(self):
        self.assertEqual(value("SHOW graph_path"), "for_the_class")
        self.assertEqual(connection.connection.deadline.total, inf)
        move_to("for_the_test")
        connection.set_deadline(60)

    test_two = test_one


class Second(TestCase):
    def test_one(self):
        self.assertEqual(value("SHOW graph_path"), "moviekb")
