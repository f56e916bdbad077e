from django.core.wsgi import get_wsgi_application
from django.db import connections
from httpx import Client, WSGITransport


def value(query, params=None, using="default"):
    with connections[using].cursor() as cursor:
        cursor.execute(query, params)
        return cursor.fetchone()[0]


def fetch(path, **params):
    """Through the real handler, which unlike the test client closes connections."""
    transport = WSGITransport(get_wsgi_application())
    return Client(transport=transport).get(f"http://testserver{path}", params=params)
