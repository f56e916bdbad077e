from django.db import migrations

from agensgraph_django import operations as graph


def count_tickets(apps, editor):
    sold = apps.get_model("box", "Ticket").objects.count()
    editor.connection.execute_query("CREATE (:total {sold: %s})", [sold])


class Migration(migrations.Migration):
    dependencies = (("box", "0002_graph"),)
    operations = (graph.RunGraphPython(count_tickets),)
