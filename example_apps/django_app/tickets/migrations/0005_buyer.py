from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("tickets", "0004_notify"),)
    operations = (
        migrations.AddField("ticket", "buyer", models.UUIDField(null=True, editable=False)),
    )
