"""Starts the router's telemetry."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from warmroute.discovery.scouts import Scouts
from warmroute.fleet.fleet import Fleet
from warmroute.insights.recorder import Recorder
from warmroute.proxy.dispatch import Dispatcher
from warmroute.proxy.intake import Intake
from warmroute.proxy.tally import Tally
from warmroute.settings import Settings
from warmroute.telemetry.endpoints import endpoint
from warmroute.telemetry.metrics import read_state
from warmroute.telemetry.series import Family
from warmroute.telemetry.watcher import Watcher


class Parts(NamedTuple):
    fleet: Fleet
    intake: Intake
    dispatcher: Dispatcher
    tally: Tally
    recorder: Recorder | None
    scouts: Scouts


@asynccontextmanager
async def telemetry(settings: Settings, parts: Parts) -> AsyncIterator[Callable[[], list[Family]]]:
    """Yields what reads the metrics."""
    traces_url = endpoint("traces", settings.otlp_endpoint, os.environ)
    metrics_url = endpoint("metrics", settings.otlp_endpoint, os.environ)
    watcher = Watcher()
    parts.intake.middlewares.append(watcher.handle)
    parts.dispatcher.observers.append(watcher.attempted)

    def read() -> list[Family]:
        return [
            *read_state(parts.fleet, parts.tally, parts.recorder),
            *parts.scouts.read(),
            *watcher.read(),
        ]

    async with AsyncExitStack() as stack:
        if traces_url or metrics_url:
            # The SDK and protobuf are slow to import.
            from warmroute.telemetry.otlp import Exporters

            exporters = Exporters()
            stack.push_async_callback(exporters.close)
            if traces_url:
                watcher.traces = exporters.send_traces(traces_url, settings.policy)
                parts.intake.hooks.append(watcher.traces.introduce)
            if metrics_url:
                exporters.send_metrics(metrics_url, read)
        yield read
