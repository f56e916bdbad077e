from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

from agensgraph_django import connection
from example_apps.cinema import GRAPH, cypher


class Screening(models.Model):
    film = models.CharField(max_length=200, unique=True)
    seats = models.PositiveSmallIntegerField(
        validators=[MinValueValidator(1), MaxValueValidator(500)]
    )

    def __str__(self) -> str:
        return self.film

    def clean(self) -> None:
        if GRAPH and self.film:
            found = connection.execute_query(cypher.FILM_EXISTS, [self.film])
            if not found.records:
                raise ValidationError({"film": "No film in the graph has this title."})
        if self.pk and self.seats and self.tickets.filter(seat__gt=self.seats).exists():  # type: ignore[attr-defined]
            raise ValidationError({"seats": "A seat with a higher number is sold."})


class Ticket(models.Model):
    screening = models.ForeignKey(Screening, models.CASCADE, related_name="tickets")
    seat = models.PositiveSmallIntegerField(validators=[MinValueValidator(1)])
    buyer = models.UUIDField(null=True, editable=False)

    class Meta:
        constraints = (models.UniqueConstraint(fields=["screening", "seat"], name="one_per_seat"),)

    def __str__(self) -> str:
        return f"{self.screening}, seat {self.seat}"

    def clean(self) -> None:
        # A form calls this even when it lacks a field.
        if hasattr(self, "screening") and self.seat and self.seat > self.screening.seats:
            raise ValidationError({"seat": f"This screening has {self.screening.seats} seats."})
