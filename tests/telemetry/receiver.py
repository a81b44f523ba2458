"""An OTLP/HTTP receiver on loopback, which decodes with the official protobuf messages."""

from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support.cluster import until


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


class Receiver:
    def __init__(self):
        self.url = ""
        self.spans = []
        # The latest of each name.
        self.metrics = {}
        self.resource = {}
        self.bodies = []

    def of_kind(self, kind):
        return [span for span in self.spans if span.kind == kind]

    async def requests(self, count):
        """Waits for that many server spans. Their children are always sent before them."""
        await until(lambda: len(self.of_kind(Span.SPAN_KIND_SERVER)) >= count)
        return self.of_kind(Span.SPAN_KIND_SERVER)

    @property
    def attempts(self):
        return self.of_kind(Span.SPAN_KIND_CLIENT)

    async def take_spans(self, request):
        self.bodies.append(body := await request.read())
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.resource = attributes(group.resource)
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return web.Response(content_type="application/x-protobuf")

    async def take_metrics(self, request):
        self.bodies.append(body := await request.read())
        for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            self.metrics |= {m.name: m for scope in group.scope_metrics for m in scope.metrics}
        return web.Response(content_type="application/x-protobuf")


@asynccontextmanager
async def otlp_receiver():
    receiver, app = Receiver(), web.Application()
    app.router.add_post("/v1/traces", receiver.take_spans)
    app.router.add_post("/v1/metrics", receiver.take_metrics)
    async with TestServer(app, host="127.0.0.1") as server:
        receiver.url = str(server.make_url(""))
        yield receiver
