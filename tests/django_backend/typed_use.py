"""What `test_typing.py` gives to each type checker."""

from typing import assert_type

from agensgraph_django import connection
from agensgraph_pool import ConnectionPool, Result


async def use() -> None:
    with connection.set_graph("north"), connection.set_settings({"role": "staff"}):
        assert_type(connection.execute_query("RETURN %s", [1]), Result)
    assert_type(await connection.aexecute_query("RETURN 1"), Result)
    assert_type(connection.pool, ConnectionPool)
    assert_type(connection.in_atomic_block, bool)
