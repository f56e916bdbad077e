"""Reads PgBouncer's console, where our role is allowed to."""

from typing import Any

import psycopg
from psycopg.rows import dict_row

from ._connect import connect
from ._model import Plan, Pooler, Route

_Row = dict[str, Any]


def inspect_pooler(conn: psycopg.Connection[Any], dsn: str, plan: Plan) -> Pooler:
    ours = conn.info.user, conn.info.dbname
    logins = {(each.role or ours[0], each.database or ours[1]) for each in plan.services}
    try:
        # The console is on the host that answered, of the several that the DSN may name.
        place = {"host": conn.info.host, "hostaddr": conn.info.hostaddr, "port": conn.info.port}
        with connect(dsn, dbname="pgbouncer", target_session_attrs="any", **place) as console:
            return _read_console(console, logins)
    except psycopg.Error:
        # The pooler may know this database and role by other names than the server does.
        ((role, database),) = conn.execute("SELECT session_user, current_database()")
        return Pooler(routes={ours: Route(role, database)})


def _read_console(console: psycopg.Connection[Any], logins: set[tuple[str, str]]) -> Pooler:
    ((version,),) = console.execute("SHOW VERSION")
    cursor = console.cursor(row_factory=dict_row)
    config = {row["key"]: row["value"] for row in cursor.execute("SHOW CONFIG")}
    databases = {row["name"]: row for row in cursor.execute("SHOW DATABASES")}
    users = {row["name"]: row for row in cursor.execute("SHOW USERS")}
    routes = {
        (role, name): _route(role, name, config, users.get(role, {}), databases.get(name, {}))
        for role, name in logins
    }
    return Pooler(
        version, int(config["max_client_conn"]), float(config["client_idle_timeout"]), routes
    )


def _route(role: str, name: str, config: _Row, user: _Row, database: _Row) -> Route:
    size = int(
        _first(user.get("pool_size"), database.get("pool_size"), config["default_pool_size"])
    )
    # Releases differ in the name of this column.
    reserve = _first(
        database.get("reserve_pool"), database.get("reserve_pool_size"), config["reserve_pool_size"]
    )
    caps = [
        size and size + int(reserve),
        _first(database.get("max_connections"), config["max_db_connections"]),
        _first(user.get("max_user_connections"), config["max_user_connections"]),
        config["max_client_conn"],
    ]
    return Route(
        role=database.get("force_user") or role,
        database=database.get("database") or name,
        size=min(cap for cap in map(int, caps) if cap > 0),  # 0 is no limit
        mode=_first(user.get("pool_mode"), database.get("pool_mode"), config["pool_mode"]),
    )


def _first(*settings: Any) -> Any:
    """The most specific setting that is given."""
    return next(each for each in settings if each is not None and str(each).strip())
