"""Exits with its pool open and a connection lent."""

import sys

from agensgraph_pool import ConnectionPool

pool = ConnectionPool(sys.argv[1])
pool.open()
conn = pool.getconn()
print(pool.execute_query("SELECT 1").records, "opentelemetry" in sys.modules)
