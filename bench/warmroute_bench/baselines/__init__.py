"""Other routers' rules, reimplemented from their descriptions, for the simulator."""

from collections.abc import Callable
from random import Random

from warmroute_bench.baselines.placement import Dynamo, LlmD, Lmetric, SessionHash, Sglang
from warmroute_bench.baselines.thunderagent import ThunderAgent
from warmroute_bench.engine import SimPool
from warmroute_bench.sim.routing import Router
from warmroute_bench.sim.setup import Setup

BASELINES: dict[str, Callable[[Setup, Random, SimPool | None], Router]] = {
    "session-hash": SessionHash,
    "sglang": Sglang,
    "llm-d": LlmD,
    "dynamo": Dynamo,
    "lmetric": Lmetric,
    "thunderagent": ThunderAgent,
}
