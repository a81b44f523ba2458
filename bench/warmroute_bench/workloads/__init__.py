"""Traces and generators, all as conversations of numbered blocks."""

from warmroute_bench.workloads.model import BLOCK_TOKENS, Conversation, Half, TraceError, Turn
from warmroute_bench.workloads.workload import Workload, open_source

__all__ = ["BLOCK_TOKENS", "Conversation", "Half", "TraceError", "Turn", "Workload", "open_source"]
