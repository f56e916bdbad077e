import os

from celery import Celery
from django.db import connection

QUEUE = os.environ["QUEUE"]
app = Celery(broker="filesystem://")
app.conf.broker_transport_options = {
    "data_folder_in": QUEUE,
    "data_folder_out": QUEUE,
    "control_folder": f"{QUEUE}.control",
    "polling_interval": 0.05,
}
app.conf.worker_enable_remote_control = False


@app.task(name="sell")
def sell(seat):
    from box.models import Ticket

    connection.execute_query("SELECT pg_sleep(0.4)")
    Ticket.objects.create(seat=seat)


@app.task(name="note_backend")
def note_backend():
    connection.execute_query("INSERT INTO seen VALUES (pg_backend_pid())")


@app.on_after_finalize.connect
def query_before_the_fork(**_):
    connection.execute_query("SELECT 1")
