"""Every test here runs against the simulated worker and against real vLLM, set up alike."""

import asyncio
import threading
from contextlib import closing, contextmanager

import pytest

from tests.contract.wire import API_KEY, BLOCK, BLOCKS, Client, Subscriber
from tests.support.vllm import SERVED, require_vllm, vllm_worker
from warmroute_bench.worker import SimWorker, WorkerConfig, write_tokenizer

TOKEN_BUDGET = 4 * BLOCK
MAX_RUNNING = 4


@contextmanager
def simulated_worker(folder):
    config = WorkerConfig(
        model=SERVED,
        block_size=BLOCK,
        capacity_tokens=BLOCKS * BLOCK,
        token_budget=TOKEN_BUDGET,
        max_running=MAX_RUNNING,
        speed=0.2,  # Slow enough for a test to look at a request in progress.
        store_responses=True,
        api_key=API_KEY,
    )
    worker = SimWorker(write_tokenizer(folder), config)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(worker.start())
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield worker
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            runner.run(worker.stop())


def real_worker():
    require_vllm()
    return vllm_worker(
        f"--api-key={API_KEY}",
        f"--max-num-batched-tokens={TOKEN_BUDGET}",
        f"--max-num-seqs={MAX_RUNNING}",
        blocks=BLOCKS,
        block_size=BLOCK,
        env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"},
    )


@pytest.fixture(scope="package", params=["simulated", pytest.param("real", marks=pytest.mark.vllm)])
def subscriber(request, tmp_path_factory):
    real = request.param == "real"
    with (
        real_worker() if real else simulated_worker(tmp_path_factory.mktemp("model")) as server,
        closing(Subscriber(Client(server.url, SERVED))) as subscriber,
    ):
        yield subscriber


@pytest.fixture
def worker(subscriber):
    """A client of an idle worker whose cache is empty."""
    subscriber.collect()
    return subscriber.client
