"""What telemetry notes about one request while it is being handled."""

import time

from aiohttp import web
from opentelemetry.trace import Span

from warmroute.proxy.front import REQUEST_ID


class Visit:
    """Times are from `time.monotonic`."""

    # Set as the request goes along. The class's values save the work of setting them each time.
    model = ""
    attempts = 0
    # Of the latest attempt.
    status = 0
    ended = 0.0
    # With tracing on: the server span, and the span id that the next attempt's worker is told.
    span: Span | None = None
    next_span_id = 0

    def __init__(self, request: web.Request) -> None:
        # Cleared at the end: tasks and connections that the request began keep its visit alive.
        self.request: web.Request | None = request
        self.started = time.monotonic()
        resource = request.match_info.route.resource
        # The route's pattern, never the client's own path.
        self.route = resource.canonical if resource else "unknown"

    def ids(self) -> dict[str, str]:
        if self.request is None:
            return {}
        ids = {"request_id": self.request.get(REQUEST_ID, "")}
        if self.span:
            ids["trace_id"] = f"{self.span.get_span_context().trace_id:032x}"
        return ids


VISIT = web.RequestKey("visit", Visit)
