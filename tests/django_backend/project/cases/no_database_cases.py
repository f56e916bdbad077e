from django.test import SimpleTestCase


class WithoutADatabase(SimpleTestCase):
    def test_a_view_that_makes_no_query_is_served(self):
        assert self.client.get("/run").json() == []
