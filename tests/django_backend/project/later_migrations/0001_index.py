from django.db import migrations

from agensgraph_django import operations as graph


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("box", "0002_graph"),)
    operations = (graph.RunCypher("CREATE PROPERTY INDEX CONCURRENTLY by_code ON hall (code)"),)
