from django.conf import settings
from django.db import migrations

from agensgraph_django import operations as graph


class Migration(migrations.Migration):
    atomic = settings.ATOMIC_MIGRATION
    dependencies = (("box", "0002_graph"),)
    operations = (
        graph.RunCypher("CREATE (:mark)"),
        graph.CreateUniqueConstraint("hall", "code", name="hall_code"),
    )
