from django.contrib.postgres.fields import ArrayField
from django.db import migrations, models
from django.utils import timezone


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Ticket",
            [
                ("id", models.BigAutoField(primary_key=True, auto_created=True, serialize=False)),
                ("seat", models.IntegerField(unique=True)),
                ("extras", models.JSONField(default=dict)),
                ("tags", ArrayField(models.TextField(), default=list)),
                ("sold", models.DateTimeField(default=timezone.now)),
            ],
        ),
    )
