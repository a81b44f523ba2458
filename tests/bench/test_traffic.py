import math

import pytest

from warmroute_bench.traffic import Turn, Workload, run_workload, summarize
from warmroute_bench.worker import SimWorker, WorkerConfig

SMALL = {"conversations": 3, "turns": 4, "start_spread": 0, "pause": (0, 0), "concurrency": 1}


@pytest.fixture
async def worker(model_folder):
    async with SimWorker(model_folder, WorkerConfig(speed=math.inf)) as worker:
        yield worker


@pytest.mark.parametrize("tools", [True, False])
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_conversations_share_the_system_prompt_only(worker, api, tools):
    turns = await run_workload(worker.url, "sim", Workload(**SMALL, api=api, tools=tools))
    assert [turn.error for turn in turns] == [None] * 12
    openings = [turn for turn in turns if turn.index == 0]
    assert [turn.prompt_tokens for turn in openings] == pytest.approx([9000] * 3, rel=0.02)
    assert [turn.cached_tokens for turn in openings] == pytest.approx([0, 8000, 8000], rel=0.02)
    assert any(b"call_" in request.body for request in worker.received) == tools
    assert not any("session" in name.lower() for name in worker.received[-1].headers)


async def test_the_seed_decides_the_requests(worker):
    async def bodies(seed):
        worker.received.clear()
        await run_workload(worker.url, "sim", Workload(**SMALL, seed=seed))
        return {request.body for request in worker.received}

    first = await bodies(1)
    assert first == await bodies(1)
    assert not first & await bodies(2)


@pytest.mark.parametrize(
    ("fault", "value", "status"), [("status", 503, 503), ("reset_mid_body", True, 200)]
)
async def test_failures_are_recorded_not_raised(worker, fault, value, status):
    setattr(worker.faults, fault, value)
    turns = await run_workload(worker.url, "sim", Workload(conversations=1, turns=2))
    assert [turn.status for turn in turns] == [status] * 2
    assert summarize(turns).failures == 2


def test_summary():
    def turn(conversation, index, worker, ttft, cached):
        return Turn(conversation, index, 200, worker, ttft, ttft, 100, cached)

    summary = summarize(
        [
            *(turn(0, 0, "a", 9.0, 0), turn(0, 1, "a", 1.0, 90), turn(0, 2, "b", 6.0, 0)),
            *(turn(1, 0, "a", 9.0, 20), turn(1, 1, "a", 2.0, 90), Turn(1, 2, 503)),
        ]
    )
    assert (summary.turns, summary.failures) == (6, 1)
    assert (summary.ttft_mean, summary.ttft_p50, summary.ttft_p99) == (3.0, 2.0, 6.0)
    assert (summary.cached_share, summary.stay_share, summary.busiest_share) == (0.4, 2 / 3, 0.8)
    assert math.isnan(summarize([]).stay_share)


def test_a_wrong_workload_names_the_field():
    with pytest.raises(ValueError, match="api must be"):
        Workload(api="completions")
    with pytest.raises(ValueError, match="turns must be"):
        Workload(turns=0)
