from django.db import migrations

from agensgraph_django import operations as graph


class Migration(migrations.Migration):
    dependencies = (("extra", "0001_mark"),)
    operations = (graph.RunCypher("CREATE (:mark)"),)
