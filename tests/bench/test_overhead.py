"""`bench overhead`: its inputs, its clocks and its checks. No test depends on a timing."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from warmroute.api import Api
from warmroute.prompt.encoder import Encoder
from warmroute_bench.overhead import client, usage
from warmroute_bench.overhead.cases import KB, Case, Kind, select
from warmroute_bench.overhead.contenders import Contender, VllmRouter, Warmroute, hit_share
from warmroute_bench.overhead.model import write_model
from warmroute_bench.overhead.results import Figures, Result, Run, targets
from warmroute_bench.overhead.tables import describe
from warmroute_bench.overhead.turns import Writer, number_in
from warmroute_bench.overhead.workers import Flight
from warmroute_bench.worker import write_tokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

LATER = Case(Kind.LATER, Api.CHAT, 16)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("vocabulary"))


@pytest.fixture(scope="module")
def model(tmp_path_factory, vocabulary):
    return write_model(tmp_path_factory.mktemp("overhead") / "model", vocabulary, None)


@pytest.fixture(scope="module")
def writer(model):
    return Writer(Encoder.load(str(model)), seed=0)


@pytest.fixture
def overhead(vocabulary):
    def run(*flags, path=None):
        command = sys.executable, "-m", "warmroute", "bench", "overhead"
        small = f"--tokenizer={vocabulary}", "--rounds=1", "--scale=0"
        env = os.environ | ({"PATH": path} if path else {})
        return subprocess.run([*command, *small, *flags], capture_output=True, text=True, env=env)

    return run


@pytest.mark.parametrize("api", Api)
@pytest.mark.parametrize("size_kb", [4, 128])
def test_later_turns_have_the_size_asked_for_and_extend_the_one_before(writer, api, size_kb):
    first, turns = writer.round(Case(Kind.LATER, api, size_kb), 0, 0.2)
    mean = sum(len(turn.body) for turn in turns) / len(turns)
    assert mean == pytest.approx(size_kb * KB, rel=0.1)
    for before, turn in zip(first + turns, turns, strict=False):
        assert before.job.prompt_tokens * 0.95 < turn.history_tokens < turn.job.prompt_tokens
    assert [number_in(turn.body) for turn in first + turns] == list(range(len(first + turns)))


def test_requests_are_written_as_the_official_clients_do(writer):
    _, turns = writer.round(Case(Kind.LATER, Api.CHAT, 128), 0, 0)
    body = json.loads(turns[0].body)
    assert list(body) == ["messages", "model", "max_tokens", "stream", "tools"]
    assert {"system", "user", "assistant", "tool"} == {one["role"] for one in body["messages"]}
    assert not turns[0].body.isascii()


def test_a_seed_repeats_its_text_and_rounds_do_not(writer, model):
    def bodies(writer, number):
        return {turn.body for turn in writer.round(LATER, number, 0)[1]}

    assert bodies(writer, 0) == bodies(writer, 0)
    assert not bodies(writer, 0) & bodies(writer, 1)
    assert not bodies(writer, 0) & bodies(Writer(Encoder.load(str(model)), seed=1), 0)


def test_cold_turns_share_next_to_nothing_and_a_break_loses_the_history(writer):
    first, (one, two) = writer.round(Case(Kind.COLD, Api.CHAT, 64), 0, 0)
    assert not first
    assert len(set(one.job.keys) & set(two.job.keys)) < len(one.job.keys) / 100
    for turn in writer.round(Case(Kind.BREAK, Api.CHAT, 64), 0, 0)[1]:
        assert 0 < turn.history_tokens < turn.job.prompt_tokens / 3


def test_a_templates_markers_become_single_tokens(tmp_path, vocabulary):
    template = tmp_path / "other.jinja"
    template.write_text("\ufeff<|observation|><arg_key>{{ messages[0].content }}")
    encoder = Encoder.load(str(write_model(tmp_path / "model", vocabulary, template)))
    assert (
        encoder.encode(Api.CHAT, {"messages": [{"role": "user", "content": "x"}]}).token_count == 3
    )


def test_options_narrow_the_cases_and_templates_get_only_later_turns():
    assert select([Kind.COLD], [Api.MESSAGES], [7], [None]) == [Case(Kind.COLD, Api.MESSAGES, 7)]
    assert {case.kind for case in select([], [], [], [None])} == set(Kind)
    assert {case.kind for case in select([], [], [], [Path("x")])} == {Kind.LATER}


def test_the_clock_counts_grandchildren_and_ended_threads():
    burn = (
        "import threading, time\n"
        "def burn():\n"
        "    while time.thread_time() < 0.2: pass\n"
        "thread = threading.Thread(target=burn); thread.start(); thread.join()\n"
        "print(flush=True); input()"
    )
    shell = ["/bin/sh", "-c", '"$@"; true', "sh", sys.executable, "-c", burn]
    with subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        pids = usage.family(process.pid)
        assert len(pids) == 2
        assert usage.cpu_seconds(pids) >= 0.2 > usage.cpu_seconds(pids[:1])
        assert usage.resident_bytes(pids) > usage.resident_bytes(pids[:1]) > 0
        process.communicate(b"\n")


async def test_workers_hold_what_they_were_sent_until_they_are_cleared(model, writer):
    async with AsyncExitStack() as stack:
        direct = Contender(await stack.enter_async_context(aiohttp.ClientSession()))
        await direct.start(stack, model, renders_in_code=False)
        first, turns = writer.round(LATER, 0, 0)
        await direct.play(first, 1)
        assert hit_share(await direct.play(turns[:2], 1)) == 1
        direct.workers[0].clear()
        assert hit_share(await direct.play(turns[2:3], 1)) == 0


@pytest.mark.parametrize(("status", "message"), [(503, "status 503"), (200, "0 of 1 chunks")])
async def test_an_error_or_an_empty_answer_fails(writer, status, message):
    async def answer(_):
        return web.Response(status=status)

    app = web.Application()
    app.router.add_post(Api.CHAT.path, answer)
    async with TestServer(app) as server, aiohttp.ClientSession() as http:
        with pytest.raises(client.Failed, match=message):
            await client.play(http, str(server.make_url("")), {}, writer.round(LATER, 0, 0)[0], 1)


def test_a_router_that_skips_its_work_is_caught(writer):
    flights = [Flight(turn) for turn in writer.round(LATER, 0, 0)[1]]
    theirs = " ".join(VllmRouter(None, Path()).problems(LATER, flights, Counter()))
    assert all(words in theirs for words in ("held their history", "tokenized", "too few hits"))
    for flight in flights:
        flight.cached_tokens = flight.turn.history_tokens
    ours = " ".join(Warmroute(None, []).problems(LATER, flights, Counter()))
    assert all(words in ours for words in ("count", "`local`", "predicted", "insights"))
    assert "held their history" not in ours


def test_targets_are_reported_as_met_or_missed():
    figures = {
        "warmroute": Figures(cpu_ms=4.0),
        "vllm-router": Figures(cpu_ms=10.0, caveat="is idle"),
        "smg": Figures(cpu_ms=2.0, problems=["it slept"]),
    }
    ratios = {"vllm-router": 0.4, "smg": 2.0}
    run = Run(
        1, 0, "", [], results=[Result(Kind.LATER, Api.CHAT, 512, "plain", 0, 0, figures, ratios)]
    )
    run.targets = targets(run)
    assert [(target.limit, target.met) for target in run.targets] == [(0.5, True), (1.25, False)]
    text = describe(run)
    assert all(part in text for part in ("*10.00", "!2.00", "MISSED", "vllm-router is idle"))
    assert "smg in later chat 512 KB plain: it slept" in text


def test_every_case_passes_its_checks_and_missing_peers_are_named(overhead, tmp_path):
    done = overhead("--api=chat", "--size=64", "--json", path=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    run = json.loads(done.stdout)
    assert run["missing"] == ["vllm-router", "smg"]
    assert "smg is not on PATH" in done.stderr
    ours = {result["kind"]: result["contenders"]["warmroute"] for result in run["results"]}
    assert set(ours) == set(Kind)
    assert all(figures["cpu_ms"] > 0 and figures["rss_mb"] > 0 for figures in ours.values())
    assert ours["paced"]["chunk_cpu_us"] > 0
    assert ours["load"]["requests_per_core_second"] > 0


def test_every_api_under_a_wrapper_that_gets_to_finish(overhead, tmp_path):
    wrapper = f"--wrap=/bin/sh -c '\"$@\"; echo $? > {tmp_path}/status' sh"
    done = overhead("--router=warmroute", "--case=later", "--size=64", wrapper)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"later {api} 64 KB plain" in done.stdout for api in Api)
    assert (tmp_path / "status").read_text() == "0\n"


@pytest.mark.parametrize("peer", ["vllm-router", "smg"])
def test_an_installed_peer_does_its_job(overhead, peer):
    if not (program := shutil.which(peer) or shutil.which(f".tools/peers/{peer}/bin/{peer}")):
        pytest.skip(f"{peer} is not installed")
    flags = f"--router=warmroute,{peer}", f"--{peer}={program}", "--case=later", "--size=64"
    done = overhead(*flags, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(result["ratios"][peer] > 0 for result in json.loads(done.stdout)["results"])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--case=slow", "'slow' is none of"),
        ("--size=0", "--size takes numbers from 2"),
        ("--size=99999", "--size takes at most"),
        ("--chat-template=absent.jinja", "absent.jinja is not a file"),
        ("--smg=./absent", "./absent is not a program"),
        ("--wrap=./absent", "cannot run ./absent"),
        ("--wrap=false", "false did not start"),
    ],
)
def test_bad_options_name_their_cause(overhead, flag, message):
    done = overhead(flag)
    assert done.returncode == 2
    assert message in done.stderr
