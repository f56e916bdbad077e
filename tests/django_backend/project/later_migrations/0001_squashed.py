from django.db import migrations

from agensgraph_django import operations as graph


class Migration(migrations.Migration):
    replaces = (("extra", "0001_mark"), ("extra", "0002_mark"))
    dependencies = (("box", "0002_graph"),)
    operations = (
        graph.RunCypher("CREATE (:mark)"),
        graph.RunCypher("CREATE (:mark)"),
    )
