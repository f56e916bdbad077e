from django.db import migrations

from agensgraph_django import operations as graph


class Migration(migrations.Migration):
    dependencies = (("box", "0002_graph"),)
    operations = (graph.RunCypher("CREATE (:mark)"),)
