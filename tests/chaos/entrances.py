"""Every way in. Importing this configures Django, which a process can do only once."""

import agensgraph_pool
from agensgraph_pool import AsyncConnectionPool, ConnectionPool
from tests.driving import ALL

from .django_app import DjangoEntrance
from .fastapi_app import FastAPIEntrance
from .flask_app import FlaskEntrance
from .jobs import Entrance
from .load import MAX_SIZE
from .pool_jobs import PoolJob
from .scope_jobs import ScopeJob


class BareJob(PoolJob, ScopeJob):
    """All that is done on a pool with no application in front."""


def entrances(dsn, pooler, has_cypher):
    options = {"min_size": 1, "max_size": MAX_SIZE, "pooler": pooler}
    return [
        *(Entrance(name, getattr(agensgraph_pool, name)(dsn, **options), BareJob) for name in ALL),
        FastAPIEntrance(AsyncConnectionPool(dsn, **options), has_cypher),
        FastAPIEntrance(ConnectionPool(dsn, **options), has_cypher),
        FlaskEntrance(ConnectionPool(dsn, **options)),
        DjangoEntrance(dsn, options),
    ]
