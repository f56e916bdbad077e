from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("tickets", "0002_screenings"),)
    operations = (
        migrations.AlterField(
            "screening",
            "seats",
            models.PositiveSmallIntegerField(
                validators=[MinValueValidator(1), MaxValueValidator(500)]
            ),
        ),
        migrations.AlterField(
            "ticket", "seat", models.PositiveSmallIntegerField(validators=[MinValueValidator(1)])
        ),
    )
