"""Sends spans and metrics to a collector, from threads that the router never waits for."""

import asyncio
import logging
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider, export
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from warmroute.telemetry.series import Distribution, Family
from warmroute.telemetry.traces import Traces

# What the last spans and metrics get at shutdown.
FLUSH_SECONDS = 1.0
_CUMULATIVE = export.AggregationTemporality.CUMULATIVE

Read = Callable[[], Sequence[Family]]


def _hide_header(record: logging.LogRecord) -> bool:
    record.msg, record.args = "an OTEL_EXPORTER_OTLP_*HEADERS entry is not name=value", ()
    return True


# The SDK logs a header that it cannot parse, and such headers hold the collector's key.
logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)


class Exporters:
    def __init__(self) -> None:
        # Without an id of its own, a replica's counters would overwrite the others'.
        ours = {"service.name": "warmroute", "service.instance.id": str(uuid.uuid4())}
        self._resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        self._shutdowns: list[Callable[[], None]] = []

    def send_traces(self, url: str, policy: str) -> Traces:
        traces = Traces(self._resource, policy)
        traces.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._shutdowns.append(traces.provider.shutdown)
        return traces

    def send_metrics(self, url: str, read: Read) -> None:
        reader = export.PeriodicExportingMetricReader(
            OTLPMetricExporter(url), metric_producers=[_Producer(read)]
        )
        provider = MeterProvider([reader], self._resource, shutdown_on_exit=False)
        self._shutdowns.append(provider.shutdown)

    async def close(self) -> None:
        # Not the loop's executor, whose threads are waited for when the process ends.
        threads = [threading.Thread(target=shutdown, daemon=True) for shutdown in self._shutdowns]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + FLUSH_SECONDS
        while any(thread.is_alive() for thread in threads) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)


class _Producer(export.MetricProducer):
    """Runs on the reader's thread, so it has the event loop make a copy of the numbers."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._loop = asyncio.get_running_loop()
        self._since = time.time_ns()

    def produce(self, timeout_millis: float = 10_000) -> list[export.ScopeMetrics]:
        copy: Future[Sequence[Family]] = Future()
        try:
            self._loop.call_soon_threadsafe(lambda: copy.set_result(self._read()))
        except RuntimeError:
            # A slow collector kept this thread until after the router had stopped.
            return []
        families, now = copy.result(timeout_millis / 1000), time.time_ns()
        metrics = [self._metric(family, now) for family in families if family.samples]
        return [export.ScopeMetrics(InstrumentationScope("warmroute"), metrics, "")]

    def _metric(self, family: Family, now: int) -> export.Metric:
        since = self._since
        if isinstance(family, Distribution):
            buckets = [
                export.HistogramDataPoint(
                    labels, since, now, sum(counts), total, counts, family.bounds, None, None
                )
                for counts, total, labels in family.samples
            ]
            histogram = export.Histogram(buckets, _CUMULATIVE)
            return export.Metric(family.name, family.text, "s", histogram)
        points = [
            export.NumberDataPoint(labels, since, now, float(value))
            for value, labels in family.samples
        ]
        data = export.Gauge(points) if family.gauge else export.Sum(points, _CUMULATIVE, True)
        return export.Metric(family.name, family.text, "", data)
