"""Uses Django's ORM, and prints its spans. It names nothing of the pool but the engine."""

import os

import django
from django.conf import settings
from django.db import models
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from psycopg.conninfo import conninfo_to_dict

provider = TracerProvider()
exporter = export.ConsoleSpanExporter(formatter=lambda span: span.to_json(None) + "\n")
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

given = conninfo_to_dict(os.environ["DSN"])
database = {"ENGINE": "agensgraph_django", "NAME": given.pop("dbname"), "OPTIONS": {}}
settings.configure(DATABASES={"default": database | {k.upper(): v for k, v in given.items()}})
django.setup()


class Ticket(models.Model):
    code = models.TextField()

    class Meta:
        app_label, db_table = "box", "ticket"


with trace.get_tracer("app").start_as_current_span("request"):
    Ticket.objects.create(code="hunter2")
    Ticket.objects.bulk_create([Ticket(code="hunter2"), Ticket(code="hunter2")])
    assert len(list(Ticket.objects.filter(code="hunter2").iterator())) == 3
    assert Ticket.objects.filter(code="hunter2").update(code="hunter2!") == 3
