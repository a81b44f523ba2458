"""Very large bodies are diagnosed in a child process."""

import os
import signal
import time

import pytest

from tests.insights.support import REWRITING_TEMPLATE, Agent, tokenizer_with
from tests.support.cluster import cluster
from warmroute.insights import helper, judge
from warmroute.insights.helper import Helper, HelperError
from warmroute_bench.harness.session import Message

HEAVY = [bytes(helper.HEAVY_BYTES + 1)]


@pytest.fixture
def running():
    yield (made := Helper())
    made.stop()


def test_only_many_bytes_or_many_objects_go_to_the_child(running):
    assert running.run([b"x" * 1_000_000], os.getpid) == os.getpid()
    child = running.run(HEAVY, os.getpid)
    assert child != os.getpid()
    assert running.run([b"{}," * 40_000] * 2, os.getpid) == child
    assert not running.is_idle(time.monotonic() - 60) and running.is_idle(time.monotonic() + 61)
    running.stop()
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def test_a_failure_says_nothing_of_the_prompt_and_a_dead_child_is_replaced(running, capfd):
    with pytest.raises(HelperError) as raised:
        running.run(HEAVY, int, "SECRET")
    child = running.run(HEAVY, os.getpid)
    with pytest.raises(EOFError):
        running.run(HEAVY, os.kill, child, signal.SIGKILL)
    assert running.run(HEAVY, os.getpid) not in (child, os.getpid())
    assert "SECRET" not in f"{raised.value!r} {capfd.readouterr()}"


async def test_the_child_diagnoses_with_the_models_own_template(tmp_path, monkeypatch):
    monkeypatch.setattr(helper, "HEAVY_BYTES", 0)
    monkeypatch.setattr(judge, "diagnose", None)
    async with cluster(tokenizer_with(tmp_path, REWRITING_TEMPLATE), 1) as router:
        agent = Agent(router, rounds=0)
        turns = [await agent.send(), await agent.step(), await agent.step()]
        agent.messages += [Message("assistant", "Done."), Message("user", "Now the tests.")]
        turns.append(await agent.send())
    assert [turn["cause"] for turn in turns] == ["none", "none", "none", "template"]
    assert turns[-1]["detail"] == "the template removed earlier reasoning"
