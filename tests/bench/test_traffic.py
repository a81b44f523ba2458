import math

import pytest

from warmroute_bench.results import Record
from warmroute_bench.traffic import Workload, run_workload, summarize
from warmroute_bench.traffic.dialects import DIALECTS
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
    openings = [turn for turn in turns if not turn.previous]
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
    def chat(*turns):
        record = None
        for worker, ttft, cached in turns:
            times = {"first_token": ttft, "finished": ttft}
            record = Record(0, 100, worker=worker, cached_tokens=cached, previous=record, **times)
            yield record

    summary = summarize(
        [
            *chat(("a", 9.0, 0), ("a", 1.0, 90), ("b", 6.0, 0)),
            *chat(("a", 9.0, 20), ("a", 2.0, 90)),
            Record(0, error="HTTP 503"),
        ]
    )
    assert (summary.turns_completed, summary.failures, summary.first_error) == (5, 1, "HTTP 503")
    assert (summary.ttft_mean, summary.later_ttft_mean) == (5.4, 3.0)
    assert (summary.recomputed_share, summary.stay_share, summary.busiest_share) == (
        0.6,
        2 / 3,
        0.8,
    )
    assert summarize([]).stay_share is None


def test_an_announced_role_is_not_a_first_token():
    def text(**delta):
        return DIALECTS["chat"].text({"choices": [{"delta": delta}]})

    assert text(role="assistant", content="") is None
    assert text(role="assistant", content="Hi") == "Hi"
    assert text(reasoning="Hm") == ""


def test_a_wrong_workload_names_the_field():
    with pytest.raises(ValueError, match="api must be"):
        Workload(api="completions")
    with pytest.raises(ValueError, match="turns must be"):
        Workload(turns=0)
