"""Real servers to test against: a throwaway cluster, PgBouncer, and a network that can fail."""

from ._pgbouncer import PgBouncer
from ._process import ServerError
from ._proxy import Proxy
from ._sandbox import rolled_back
from ._server import Server

__all__ = ["PgBouncer", "Proxy", "Server", "ServerError", "rolled_back"]
