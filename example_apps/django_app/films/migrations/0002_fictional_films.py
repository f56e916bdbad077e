from django.db import migrations

from agensgraph_django import operations as graph
from example_apps.cinema import FILMS, cypher


class Migration(migrations.Migration):
    dependencies = (("films", "0001_initial"),)
    operations = (
        graph.RunCypher(
            [(cypher.ADD_FILMS, [FILMS]), (cypher.ADD_CASTS, [FILMS])],
            reverse_cypher="MATCH (n {cinema_demo: true}) DETACH DELETE n",
        ),
    )
