"""Runs after the examples of the manual's page on Django, in their namespace."""

import sys

from django.db import connection
from django.test import Client

with connection.set_graph("moviekb"), connection.schema_editor() as editor:
    for operation in sys.modules[__name__].Migration.operations:
        operation.database_forwards("films", editor, None, None)

assert Client().post("/sign-up/east").status_code == 201
assert Client().post("/sign-up/east").status_code == 409
connection.set_graph("tenant_east")
connection.execute_query("CREATE VLABEL person; CREATE ELABEL knows")
connection.set_settings({"role": "staff_east"})
connection.execute_query("CREATE (:person)-[:knows]->(:person)")
connection.execute_query("MATCH (p:person)-[:knows*1..2]->() SET p.born = 1971")
connection.execute_query("MATCH (n) DETACH DELETE n")
