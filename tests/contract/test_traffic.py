"""Generated conversations are accepted, and each turn builds on the one before."""

from itertools import pairwise

import pytest

from tests.contract.wire import API_KEY, BLOCK
from warmroute_bench.traffic import Workload, run_workload


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_turns_reuse_their_history(worker, api, stream):
    workload = Workload(
        conversations=1,
        turns=3,
        system_tokens=200,
        opening_tokens=40,
        turn_tokens=20,
        reply_tokens=2,
        start_spread=0,
        pause=(0, 0),
        api=api,
        stream=stream,
    )
    headers = {"Authorization": f"Bearer {API_KEY}"}
    turns = await run_workload(worker.url, worker.model, workload, headers=headers)
    assert [(turn.status, turn.error) for turn in turns] == [(200, None)] * 3
    assert all(0 < turn.ttft <= turn.duration for turn in turns)
    assert turns[0].cached_tokens == 0
    for earlier, later in pairwise(turns):
        assert later.prompt_tokens >= earlier.prompt_tokens + 20
        assert later.cached_tokens >= earlier.prompt_tokens // BLOCK * BLOCK
