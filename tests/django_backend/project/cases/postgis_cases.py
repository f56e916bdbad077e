from atlas.models import Cinema
from django.contrib.gis.geos import Point, Polygon
from django.contrib.gis.measure import D
from django.db import connection
from django.test import TransactionTestCase

from agensgraph_pool.errors import DeadlineExceeded


class Geometry(TransactionTestCase):
    def test_values_and_lookups_work_on_every_connection(self):
        square = Polygon.from_bbox((0, 0, 1, 1))
        Cinema.objects.create(name="Near", place=Point(10.75, 59.91), grounds=square)
        Cinema.objects.create(name="Far", place=Point(5.32, 60.39))
        for _ in range(2):
            near = Cinema.objects.get(place__distance_lt=(Point(10.7, 59.9), D(km=10)))
            self.assertEqual((near.name, near.place.coords), ("Near", (10.75, 59.91)))
            inside = Cinema.objects.filter(grounds__contains=Point(0.5, 0.5))
            self.assertEqual([it.grounds.area for it in inside.iterator()], [1])
            connection.pool.invalidate()

    def test_the_pool_s_calls_work(self):
        with self.assertRaises(DeadlineExceeded), connection.set_deadline(0.2):
            connection.execute_query("SELECT pg_sleep(20)")
