"""A model of vLLM's scheduler and prefix cache, with no I/O and no clock of its own."""

from warmroute_bench.engine.records import Cleared, Event, Removed, Request, Step, Stored
from warmroute_bench.engine.scheduler import Engine

__all__ = ["Cleared", "Engine", "Event", "Removed", "Request", "Step", "Stored"]
