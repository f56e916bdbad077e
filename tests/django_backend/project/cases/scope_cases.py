from math import inf
from time import sleep

from django.db import connection
from django.test import TestCase, TransactionTestCase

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


class Late(TestCase):
    def test_one(self):
        self.assertEqual(value("SELECT 1"), 1)
        connection.set_deadline(0.01)
        sleep(0.02)

    test_two = test_one


class LateWithoutTransaction(TransactionTestCase):
    test_one = test_two = Late.test_one


class Second(TestCase):
    def test_one(self):
        self.assertEqual(value("SHOW graph_path"), "moviekb")
