"""Generated agent conversations and the client that plays them."""

from warmroute_bench.traffic.driver import run_workload
from warmroute_bench.traffic.results import Summary, Turn, summarize
from warmroute_bench.traffic.workload import Workload

__all__ = ["Summary", "Turn", "Workload", "run_workload", "summarize"]
