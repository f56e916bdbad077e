from django.db import migrations

from agensgraph_django import operations as graph


class Migration(migrations.Migration):
    initial = True
    operations = (
        graph.CreateVertexLabel("movie"),
        graph.CreateVertexLabel("person"),
        graph.CreateEdgeLabel("acted_in"),
        graph.CreateEdgeLabel("directed"),
    )
