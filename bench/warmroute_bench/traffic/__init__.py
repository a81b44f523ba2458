"""The HTTP client, and scripted agent conversations with tools, in any of three APIs."""

from warmroute_bench.traffic.driver import run_workload, summarize
from warmroute_bench.traffic.workload import Workload

__all__ = ["Workload", "run_workload", "summarize"]
