"""Starts two servers, forks, prints their ports, and waits to be ended."""

import os
import sys
import time

from agensgraph_pool.testing import PgBouncer, Server

with Server() as server, PgBouncer(server) as bouncer:
    if os.fork() == 0:
        sys.exit()
    os.wait()
    print(server.port, bouncer.port, flush=True)
    time.sleep(120)
