"""A simulated vLLM worker: real HTTP and ZMQ protocols around the engine model."""

from warmroute_bench.engine import SimPool
from warmroute_bench.worker.config import Faults, WorkerConfig
from warmroute_bench.worker.server import SimWorker
from warmroute_bench.worker.tokenizer import write_tokenizer

__all__ = ["Faults", "SimPool", "SimWorker", "WorkerConfig", "write_tokenizer"]
