from django.conf import settings
from django.db import migrations

from agensgraph_django import operations

GRAPH_OPERATIONS = (
    operations.CreateVertexLabel("place"),
    operations.CreateVertexLabel("hall", inherits="place"),
    operations.CreateEdgeLabel("next_to"),
    operations.CreatePropertyIndex("hall", ["floor", "seats"], name="hall_size"),
    operations.CreateUniqueConstraint("hall", "name", name="hall_name"),
    operations.RunCypher(
        [("CREATE (:hall %s)-[:next_to]->(:place)", [{"name": "C:\\new 100%"}])],
        "MATCH (n:place) DETACH DELETE n",
    ),
)


class Migration(migrations.Migration):
    dependencies = (("box", "0001_initial"),)
    operations = GRAPH_OPERATIONS if settings.GRAPH else ()
