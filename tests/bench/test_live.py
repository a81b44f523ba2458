import json
import math
from dataclasses import replace
from itertools import islice, pairwise

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.command import run
from warmroute.api import Api
from warmroute_bench.live import player
from warmroute_bench.live.chats import Chats
from warmroute_bench.live.endpoint import Endpoint
from warmroute_bench.live.fit import Sample, solve
from warmroute_bench.profiles import PROFILES, load_profile
from warmroute_bench.results import Cell, Record
from warmroute_bench.worker import SimWorker, WorkerConfig
from warmroute_bench.workloads import Workload, open_source

INSTANT = WorkerConfig(speed=math.inf)
UNBROKEN = "agents:rewrite=0,clear=0,retool=0,delegate=0,turns=6"


def turns_of(conversation):
    for turn in conversation.turns:
        yield conversation, turn
        for agent in turn.agents:
            yield from turns_of(agent)


def turns(trace, count, scale=1.0):
    for conversation in islice(Workload(open_source(trace), scale=scale).conversations(), count):
        yield from turns_of(conversation)


@pytest.fixture
def trace(tmp_path):
    """Three requests, a little apart, that share their first 512 tokens."""
    lines = (
        {"timestamp": 100 * n, "input_length": 1024, "output_length": 4, "hash_ids": [0, 1 + n]}
        for n in range(3)
    )
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return str(path)


async def play(url, trace):
    endpoint = await Endpoint(url, "sim").checked()
    cell = Cell(kind="measured", trace=trace)
    return await player.play(endpoint, Workload(open_source(trace)), cell, "x", 600)


def test_a_conversation_is_a_chat_that_grows():
    chats = Chats(0)
    written = [chats.write(*pair).messages for pair in turns(UNBROKEN, 1)]
    assert len(written) > 2
    assert [message["role"] for message in written[0]] == ["system", "user"]
    for earlier, later in pairwise(written):
        assert later[:-2] == earlier
        assert [message["role"] for message in later[-2:]] == ["assistant", "user"]


def test_the_salt_alone_decides_the_text():
    def text(salt):
        chats = Chats(salt)
        return [chats.write(*pair).messages[0]["content"][:60] for pair in turns("agents", 2)]

    assert text(1) == text(1)
    assert not set(text(1)) & set(text(2))


@pytest.mark.parametrize(
    ("trace", "count", "scale"),
    [
        ("agents:rewrite=0.2,clear=0.1,retool=0.1,delegate=0.2,turns=8,harnesses=1", 3, 0.25),
        ("shared-prefix:prefixes=3", 12, 0.3),
        ("no-sharing", 5, 1),
    ],
)
async def test_shared_blocks_are_shared_tokens(model_folder, trace, count, scale):
    chats = Chats(0)
    async with SimWorker(model_folder, INSTANT) as worker:
        endpoint = Endpoint(worker.url, "sim")
        async with endpoint.client() as client:
            for conversation, turn in turns(trace, count, scale):
                messages, known = chats.write(conversation, turn)
                await client.send(Api.CHAT, endpoint.body(messages, 1), record := Record(0))
                assert record.prompt_tokens == pytest.approx(turn.prompt_tokens, abs=12)
                assert record.cached_tokens == pytest.approx(known, abs=64)


def test_scaling_keeps_the_share_that_is_shared():
    def shared(scale):
        chats = Chats(0)
        played = [(chats.write(c, t).known_tokens, t) for c, t in turns("agents", 3, scale)]
        tokens = sum(turn.prompt_tokens for _, turn in played)
        return tokens, sum(known for known, _ in played) / tokens

    (whole, share), (small, small_share) = shared(1), shared(0.1)
    assert small == pytest.approx(whole / 10, rel=0.01)
    assert small_share == pytest.approx(share, abs=0.02)


async def test_every_run_starts_cold_without_a_cache_salt(model_folder, trace):
    async with SimWorker(model_folder, INSTANT) as worker:
        for _ in range(2):
            result = await play(worker.url, trace)
            assert result.turns_completed == 3
            assert result.recomputed_share == pytest.approx(2 / 3, abs=0.01)
            assert result.ideal_recomputed_share == pytest.approx(2 / 3, abs=0.01)
        assert not any(b"cache_salt" in request.body for request in worker.received)


async def test_requests_that_still_wait_at_the_end_count_with_their_age(model_folder):
    cell = Cell(kind="measured", trace="agents", sessions=1)
    async with SimWorker(model_folder, INSTANT) as worker:
        worker.faults.freeze = True
        workload = Workload(open_source("no-sharing"))
        result = await player.play(Endpoint(worker.url, "sim"), workload, cell, "x", 2)
    assert (result.turns_completed, result.turns_unfinished, result.failures) == (0, 1, 0)
    assert 0 < result.ttft_mean <= result.seconds


async def test_a_plain_endpoint_that_sheds_load_and_fails(trace, monkeypatch):
    """It lists no models, refuses unknown fields and does not say what was cached."""
    monkeypatch.setattr(player, "RETRY_SECONDS", 0.01)
    statuses = [200, 429, 500, 200, 200]

    async def answer(request):
        status = 400 if "ignore_eos" in await request.json() else statuses.pop(0)
        usage = {"prompt_tokens": 1000, "completion_tokens": 4}
        reply = {"choices": [{"message": {"content": "Hi"}}], "usage": usage}
        return web.json_response(reply, status=status)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        result = await play(str(server.make_url("")), trace)
    assert (result.turns_completed, result.rejections, result.failures) == (2, 1, 1)
    assert result.first_error.startswith("HTTP 500")
    assert result.recomputed_share is result.balance is None


async def test_the_command_measures_a_url_with_the_key_in_the_environment(model_folder, tmp_path):
    config = replace(INSTANT, api_key="key", max_model_len=3000)
    flags = "--sessions", "1,2", "--scale", 0.1, "--minutes", 0.03, "--max-think", 0.05
    async with SimWorker(model_folder, config) as worker:
        command = "bench", "live", "--url", f"mine={worker.url}/v1", *flags
        refused = await run(*command, env={"OPENAI_API_KEY": ""})
        more = "--session-header", "x-chat", "--html", tmp_path / "r.html", "--ttft-target", 100
        status, output = await run(*command, *more, env={"OPENAI_API_KEY": "key"})
        assert "x-chat" in worker.received[-1].headers
    assert refused[0] == 2 and "HTTP 401" in refused[1]
    assert status == 0, output  # No turn failed, so none was over the worker's context.
    assert output.count("Measured, ") == 2
    assert "Load sustained with p90 TTFT within 100 s" in output
    assert "<td>mine</td>" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "no workers"),
        ("--url gateway", "--url takes a URL"),
        ("--url http://127.0.0.1 --policy warmroute", "need --worker"),
        ("--worker http://127.0.0.1 --policy llm-d", "'llm-d' is none of"),
        ("--url http://127.0.0.1 --html missing/report.html", "cannot write"),
        ("--url http://127.0.0.1 --minutes inf", "finite"),
    ],
)
async def test_bad_flags_are_named_before_anything_is_sent(flags, message):
    status, output = await run("bench", "live", *flags.split())
    assert status == 2
    assert message in output


async def test_a_worker_that_is_down_is_named(model_folder):
    async with SimWorker(model_folder, INSTANT) as up, SimWorker(model_folder, INSTANT) as down:
        await down.stop()
        status, output = await run("bench", "live", "--worker", up.url, "--worker", down.url)
    assert status == 2
    assert f"warmroute: {down.url}: " in output


def test_the_fit_finds_coefficients_and_none_is_negative():
    exact, errors = solve([Sample((1, n, n * n), 2 + 3 * n + n * n / 2) for n in (1, 5, 20, 90)])
    assert exact == pytest.approx([2, 3, 0.5])
    assert max(errors) < 1e-9
    assert solve([Sample((1, n), 3 * n - 1) for n in (1, 5, 20)])[0][0] == 0


async def test_a_fitted_profile_can_be_simulated(model_folder, tmp_path):
    config = WorkerConfig(profile=PROFILES["32b-2xh100"], capacity_tokens=6400, speed=4)
    async with SimWorker(model_folder, config) as worker:
        status, output = await run("bench", "fit", "--worker", worker.url, "--out", tmp_path / "p")
    assert status == 0, output
    assert load_profile(str(tmp_path / "p")).capacity_tokens == 6400
    flags = "--profile", tmp_path / "p", "--scale", 0.05, "--sessions", 4, "--minutes", 1
    status, output = await run("bench", "sim", *flags)
    assert status == 0
    assert "Simulated: 8 x sim (fitted)" in output
