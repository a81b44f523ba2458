"""Starts the router's telemetry."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from warmroute.fleet.fleet import Fleet
from warmroute.insights.recorder import Recorder
from warmroute.proxy.dispatch import Dispatcher
from warmroute.proxy.intake import Intake
from warmroute.proxy.tally import Tally
from warmroute.settings import Settings
from warmroute.telemetry.metrics import Metrics


class Parts(NamedTuple):
    fleet: Fleet
    intake: Intake
    dispatcher: Dispatcher
    tally: Tally
    recorder: Recorder | None


@asynccontextmanager
async def telemetry(settings: Settings, parts: Parts) -> AsyncIterator[Callable[[], bytes]]:
    """Yields what gives the Prometheus text."""
    yield Metrics(parts.fleet, parts.tally, parts.recorder).text
