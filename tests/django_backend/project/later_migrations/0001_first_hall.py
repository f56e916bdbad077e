from django.db import migrations

from agensgraph_django import operations as graph


def first_hall(apps, editor):
    return editor.connection.execute_query("MATCH (h:hall) RETURN h").records[0]


class Migration(migrations.Migration):
    dependencies = (("box", "0002_graph"),)
    operations = (graph.RunGraphPython(first_hall),)
