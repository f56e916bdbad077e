from django.db import models


class Screening(models.Model):
    film = models.CharField(max_length=200, unique=True)
    seats = models.PositiveSmallIntegerField()

    def __str__(self) -> str:
        return self.film


class Ticket(models.Model):
    screening = models.ForeignKey(Screening, models.CASCADE, related_name="tickets")
    seat = models.PositiveSmallIntegerField()

    class Meta:
        constraints = (models.UniqueConstraint(fields=["screening", "seat"], name="one_per_seat"),)

    def __str__(self) -> str:
        return f"{self.screening}, seat {self.seat}"
