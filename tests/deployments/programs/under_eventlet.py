"""Arguments: when to patch, and a DSN. Prints why the pool did not open."""
# ruff: noqa: E402

import sys

import eventlet

when, dsn = sys.argv[1:]
if when == "first":
    eventlet.monkey_patch()

from agensgraph_pool import ConnectionPool, errors

eventlet.monkey_patch()
try:
    ConnectionPool(dsn, open=False).open()
except errors.ConfigurationError as error:
    print(error)
