from django.apps.registry import Apps
from django.db import migrations

from example_apps.cinema import FILMS, SEATS


def add_screenings(apps: Apps, schema_editor: object) -> None:
    for film in FILMS:
        apps.get_model("tickets", "Screening").objects.get_or_create(
            film=film["title"], seats=SEATS
        )


class Migration(migrations.Migration):
    dependencies = (("tickets", "0001_initial"),)
    operations = (migrations.RunPython(add_screenings, migrations.RunPython.noop),)
