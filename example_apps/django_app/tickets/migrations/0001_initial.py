from django.db import migrations, models


def key() -> tuple[str, "models.BigAutoField[int, int]"]:
    return "id", models.BigAutoField(
        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
    )


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Screening",
            [
                key(),
                ("film", models.CharField(max_length=200, unique=True)),
                ("seats", models.PositiveSmallIntegerField()),
            ],
        ),
        migrations.CreateModel(
            "Ticket",
            [
                key(),
                (
                    "screening",
                    models.ForeignKey("tickets.screening", models.CASCADE, related_name="tickets"),
                ),
                ("seat", models.PositiveSmallIntegerField()),
            ],
        ),
        migrations.AddConstraint(
            "ticket", models.UniqueConstraint(fields=("screening", "seat"), name="one_per_seat")
        ),
    )
