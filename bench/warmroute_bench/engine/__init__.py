"""A model of vLLM's scheduler and prefix cache, with no I/O and no clock of its own."""

from warmroute_bench.engine.records import Cleared, Event, Medium, Removed, Request, Step, Stored
from warmroute_bench.engine.scheduler import Engine
from warmroute_bench.engine.tiers import SimPool

__all__ = [
    "Cleared",
    "Engine",
    "Event",
    "Medium",
    "Removed",
    "Request",
    "SimPool",
    "Step",
    "Stored",
]
