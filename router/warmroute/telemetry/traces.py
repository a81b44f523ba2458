"""A server span for each request, and under it a span for each attempt on a worker."""

import time

from aiohttp import web
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import Span, SpanKind, StatusCode, get_current_span, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmroute.proxy.call import Call
from warmroute.proxy.finished import Finished
from warmroute.proxy.front import REQUEST_ID, TENANT
from warmroute.scheduling.request import Ticket
from warmroute.telemetry import names
from warmroute.telemetry.visit import VISIT, Visit

Attributes = dict[str, str | int | float]

_W3C = TraceContextTextMapPropagator()
# A valid header has 55. The SDK would log a line for each one that is far longer.
_TRACEPARENT_CHARACTERS = 256


class _Ids(RandomIdGenerator):
    """An attempt's span is made when it has ended, but its worker was told its id before."""

    promised = 0

    def generate_span_id(self) -> int:
        promised, self.promised = self.promised, 0
        return promised or super().generate_span_id()


class Traces:
    def __init__(self, resource: Resource, policy: str) -> None:
        self._ids = _Ids()
        self._policy = policy
        self.provider = TracerProvider(
            resource=resource, id_generator=self._ids, shutdown_on_exit=False
        )
        self._tracer = self.provider.get_tracer("warmroute")

    def begin(self, visit: Visit, request: web.Request) -> None:
        visit.span = self._tracer.start_span(
            f"{request.method} {visit.route}",
            _client_context(request),
            SpanKind.SERVER,
            {names.METHOD: request.method, names.ROUTE: visit.route},
            start_time=_wall(visit.started),
        )

    def introduce(self, call: Call) -> None:
        """Makes the worker's spans children of the next attempt's."""
        visit = call.request[VISIT]
        assert visit.span
        ours = visit.span.get_span_context()
        visit.next_span_id = span_id = self._ids.generate_span_id()
        call.headers["traceparent"] = (
            f"00-{ours.trace_id:032x}-{span_id:016x}-{ours.trace_flags:02x}"
        )
        # It belongs to the client's trace, so it must not follow into one that we began.
        if "tracestate" in call.headers:
            theirs = get_current_span(_client_context(call.request)).get_span_context()
            if not theirs.is_valid:
                call.headers.popall("tracestate")

    def attempted(self, visit: Visit, finished: Finished, held: float) -> None:
        if visit.span and visit.span.is_recording():
            operation = names.operation(finished.call.api)
            attributes: Attributes = {
                names.OPERATION: operation,
                names.PROVIDER: "vllm",
                names.MODEL: visit.model,
                "warmroute.attempt": visit.attempts,
                "warmroute.policy": self._policy,
                "warmroute.worker": finished.worker.name,
                "warmroute.hold_seconds": held,
                **_decision(finished.ticket),
                **_outcome(finished),
            }
            name, sent = f"{operation} {visit.model}", finished.ticket.prefill.sent
            _close(self._child(visit, name, attributes, sent), finished.status, finished.ended)
        self.introduce(finished.call)

    def end(self, visit: Visit, request: web.Request, status: int, worker: str | None) -> None:
        span, now = visit.span, time.monotonic()
        if not (span and span.is_recording()):
            return
        if worker and not visit.attempts:
            # A call routed by load alone has no ticket, so its attempts share one span.
            child = self._child(visit, "forward", {"warmroute.worker": worker}, visit.started)
            _close(child, status, now)
        tenant = request.get(TENANT)
        known = {
            "warmroute.request_id": request.get(REQUEST_ID),
            "warmroute.tenant": tenant.name if tenant else None,
            "warmroute.worker": worker,
            names.MODEL: visit.model,
        }
        span.set_attributes({name: value for name, value in known.items() if value})
        _close(span, status, now)

    def _child(self, visit: Visit, name: str, attributes: Attributes, started: float) -> Span:
        assert visit.span
        self._ids.promised = visit.next_span_id
        parent = set_span_in_context(visit.span, Context())
        return self._tracer.start_span(
            name, parent, SpanKind.CLIENT, attributes, start_time=_wall(started)
        )


def _client_context(request: web.Request) -> Context:
    """Without `tracestate`, which is the client's free text. That goes to the worker unread."""
    header = request.headers.get("traceparent", "")[:_TRACEPARENT_CHARACTERS]
    return _W3C.extract({"traceparent": header})


def _wall(monotonic: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic) * 1e9)


def _close(span: Span, status: int, ended: float) -> None:
    span.set_attribute(names.STATUS, status)
    if status >= 500:
        # No description: a worker's message may quote the prompt.
        span.set_attribute(names.ERROR, str(status))
        span.set_status(StatusCode.ERROR)
    span.end(_wall(ended))


def _decision(ticket: Ticket) -> Attributes:
    plan, targets = ticket.plan, ticket.choice.targets
    costs = dict(zip((target.name for target in targets), map(float, ticket.scores), strict=True))
    loads = "load" if ticket.cached_tokens > ticket.match.cached_tokens else "none"
    attributes: Attributes = {
        "warmroute.candidates": len(targets),
        "warmroute.cost": costs.pop(ticket.target.name),
        "warmroute.prompt_tokens": ticket.job.prompt.token_count,
        "warmroute.predicted_cached_tokens": ticket.cached_tokens,
        "warmroute.transfer": "recompute" if plan.declines_pool else loads,
    }
    if costs:
        second = min(costs, key=costs.__getitem__)
        attributes["warmroute.runner_up.worker"] = second
        attributes["warmroute.runner_up.cost"] = costs[second]
    return attributes


def _outcome(finished: Finished) -> Attributes:
    ticket, attributes = finished.ticket, Attributes()
    if ticket.job.streamed and ticket.first_token_at is not None:
        attributes[names.FIRST_CHUNK] = ticket.first_token_at - ticket.prefill.sent
    if usage := finished.usage:
        attributes[names.INPUT_TOKENS] = usage.prompt_tokens
        attributes[names.OUTPUT_TOKENS] = usage.output_tokens
        if usage.cached_tokens is not None:
            attributes[names.CACHED_TOKENS] = usage.cached_tokens
    return attributes
