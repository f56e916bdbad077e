"""Django's PostGIS backend and ours, as one."""

from django.contrib.gis.db.backends.postgis import base as postgis
from django.contrib.gis.db.backends.postgis.introspection import PostGISIntrospection
from django.contrib.gis.db.backends.postgis.operations import PostGISOperations

from agensgraph_pool import Connection

from .. import base
from .._database_operations import DatabaseIntrospection, DatabaseOperations


class Introspection(DatabaseIntrospection, PostGISIntrospection):
    pass


class Operations(DatabaseOperations, PostGISOperations):
    pass


class DatabaseWrapper(base.DatabaseWrapper, postgis.DatabaseWrapper):
    introspection_class = Introspection
    ops_class = Operations

    def configure_connection(self, conn: Connection) -> None:
        # Django remembers the types' ids by alias, though a test database has others.
        self.register_geometry_adapters(conn, clear_caches=True)  # type: ignore[arg-type]

    def prepare_database(self) -> None:
        super().prepare_database()
        self.pool.invalidate()  # Its connections may have been made before the extension was.
