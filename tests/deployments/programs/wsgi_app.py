"""Opens and uses its pool at import, which under --preload is before the fork and the patching."""

import os
import threading
import time

from agensgraph_pool import ConnectionPool

pool = ConnectionPool(os.environ["DSN"], min_size=1, max_size=3, open=True)
pool.execute_query("SELECT 1")
threads_at_load = threading.active_count()


def application(environ, start_response):
    with pool.connection(timeout=20) as conn:
        conn.execute("SELECT pg_advisory_xact_lock(1)")
        time.sleep(0.005)
        (echo,) = conn.execute("SELECT %s::text", (environ["QUERY_STRING"],)).fetchone()
    start_response("200 OK", [("Threads-At-Load", str(threads_at_load))])
    return [echo.encode()]
