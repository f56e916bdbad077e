from django.contrib.gis.db import models


class Cinema(models.Model):
    name = models.TextField()
    place = models.PointField(geography=True)
    grounds = models.PolygonField(null=True)
