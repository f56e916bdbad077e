from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.utils import timezone


class Ticket(models.Model):
    seat = models.IntegerField(unique=True)
    extras = models.JSONField(default=dict)
    tags = ArrayField(models.TextField(), default=list)
    sold = models.DateTimeField(default=timezone.now)
