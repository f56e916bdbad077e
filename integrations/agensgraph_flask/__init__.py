"""A request is a borrow, for Flask."""

from importlib.util import find_spec

if find_spec("flask") is None:
    raise ImportError("agensgraph_flask needs Flask: install agensgraph-pool[flask]")

from ._app import init_app
from ._request import get_conn, get_deadline, may_have_committed, set_deadline, set_rollback

__all__ = [
    "get_conn",
    "get_deadline",
    "init_app",
    "may_have_committed",
    "set_deadline",
    "set_rollback",
]
