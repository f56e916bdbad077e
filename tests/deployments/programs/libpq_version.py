"""Prints the version of the libpq that psycopg finds, or 0."""

try:
    from psycopg import pq
except ImportError:
    print(0)
else:
    print(pq.version())
