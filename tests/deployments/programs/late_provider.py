"""Sets the global meter provider between instrumenting two pools."""

import sys

from opentelemetry.metrics import set_meter_provider
from opentelemetry.sdk.metrics import MeterProvider, export

from agensgraph_pool import ConnectionPool, metrics

with (
    ConnectionPool(sys.argv[1], name="early") as early,
    ConnectionPool(sys.argv[1], name="late") as late,
):
    # A connection that is still being made would add a figure to one pool only.
    early.wait(), late.wait()
    metrics.instrument(early)
    set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
    metrics.instrument(late)
    early.execute_query("SELECT 1"), late.execute_query("SELECT 1")
    print(reader.get_metrics_data().to_json())
