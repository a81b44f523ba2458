import asyncio
import json
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.prompt.tiny import write_model
from tests.support.agent_requests import ASK, REQUESTS, say
from warmroute.api import Api
from warmroute.prompt import reader as reader_module
from warmroute.prompt import remote
from warmroute.prompt.encoder import Encoder
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.keys import pack_tokens
from warmroute.prompt.opening import opening
from warmroute.prompt.reader import PromptReader

PLAIN = {"messages": [ASK]}
TOOLS = REQUESTS[Api.CHAT]["tools"]
MEDIA = {"messages": [say("user", [{"type": "image_url", "image_url": {"url": "data:,"}}])]}
WORKER_IDS = [7, 8, 9]


class Rig:
    """A reader, its clock, and a worker that agrees with it until told otherwise."""

    def __init__(self, model, encoder):
        self.now, self.calls, self.mode = 0.0, 0, "agree"
        self.encoder = encoder
        self.reader = PromptReader("m", model, None, self.render, lambda: self.now)

    async def render(self, api, raw):
        self.calls += 1
        body = json.loads(raw)
        if self.mode == "frozen":
            await asyncio.Event().wait()
        if self.mode == "off" or body.get("rejected"):
            return None
        if self.mode == "garbled":
            return b"<html>"
        ids = WORKER_IDS
        if self.mode == "agree" and body != MEDIA:
            ids = memoryview(self.encoder.encode(api, body).packed).cast("I").tolist()
        reply = {"token_ids": ids}
        return json.dumps([reply] if api is Api.COMPLETIONS else reply).encode()

    async def source(self, body, api=Api.CHAT):
        """Read a request, let its background work run, and say where its tokens came from."""
        before = self.reader.counts.copy()
        self.prompt = await self.reader.read(api, body, json.dumps(body).encode())
        for _ in range(5):
            await asyncio.sleep(0)
        (source,) = (self.reader.counts - before).keys() - {"checked", "mismatch"}
        assert self.prompt.exact is (source != "estimate")
        return source


@pytest.fixture
async def rig(model, encoder):
    rig = Rig(model, encoder)
    await rig.reader.load()
    yield rig
    await rig.reader.close()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def test_each_shape_is_checked_once_and_then_sampled(rig):
    assert "not yet checked" in rig.reader.status
    for _ in range(20):
        assert await rig.source(PLAIN) == await rig.source(TOOLS) == "local"
        assert await rig.source({"prompt": "ab"}, Api.COMPLETIONS) == "local"
    assert rig.calls == 3
    rig.now += reader_module.SAMPLE_SECONDS
    for _ in range(20):
        await rig.source(PLAIN)
    assert rig.calls == rig.reader.counts["checked"] == 4
    assert rig.reader.status == "local tokens, checked against a worker"


async def test_a_mismatch_moves_only_its_shape_to_the_worker_until_they_agree(rig, caplog):
    await rig.source(PLAIN)
    rig.mode = "differ"
    assert [await rig.source(TOOLS) for _ in range(3)] == ["worker"] * 3
    assert rig.prompt.packed == pack_tokens(WORKER_IDS)
    assert await rig.source(PLAIN) == "local"
    assert "chat (tools)" in rig.reader.status
    assert rig.reader.counts["mismatch"] > 0
    assert len(caplog.records) == 1 and ASK["content"] not in caplog.text
    rig.mode = "agree"
    assert [await rig.source(TOOLS) for _ in range(5)] == ["worker"] * 4 + ["local"]


async def test_a_sample_catches_a_later_mismatch(rig):
    await rig.source(PLAIN)
    rig.mode, rig.now = "differ", reader_module.SAMPLE_SECONDS
    assert [await rig.source(PLAIN) for _ in range(2)] == ["local", "worker"]


@pytest.mark.parametrize("mode", ["off", "garbled"])
async def test_without_a_render_endpoint_it_trusts_itself_backs_off_and_recovers(rig, mode):
    rig.mode = mode
    for rig.now in range(100):
        assert await rig.source(PLAIN) == "local"
        assert await rig.source(MEDIA) == "estimate"
    assert rig.calls < 10
    assert "--enable-scale-out" in rig.reader.status
    rig.mode, rig.now = "agree", 1000
    assert [await rig.source(MEDIA) for _ in range(2)] == ["estimate", "worker"]


async def test_a_frozen_worker_is_not_waited_for_again(rig, monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.01)
    rig.mode = "frozen"
    assert await rig.source(PLAIN) == "local"
    await until(lambda: "no render endpoint" in rig.reader.status)
    calls = rig.calls
    assert [await rig.source(body) for body in (PLAIN, TOOLS, MEDIA)] == ["local"] * 2 + [
        "estimate"
    ]
    assert rig.calls == calls


async def test_rejected_requests_disable_nothing(rig):
    for _ in range(20):
        assert await rig.source(MEDIA | {"rejected": True}) == "estimate"
        assert await rig.source(PLAIN | {"rejected": True}) == "local"
    assert await rig.source(MEDIA) == "worker"
    rig.now += 1
    await rig.source(PLAIN)
    assert rig.reader.counts["checked"] == 1


async def test_large_work_leaves_the_event_loop(rig, monkeypatch):
    threads = []
    tokenize = rig.reader.encoder.tokenize

    def watched(*args):
        threads.append(threading.current_thread())
        return tokenize(*args)

    monkeypatch.setattr(rig.reader.encoder, "tokenize", watched)
    body = {"messages": [say("user", "ab " * 30)] * 1200}
    for _ in range(2):
        assert await rig.source(body) == "local"
    assert [thread is threading.current_thread() for thread in threads] == [False, True]


async def test_reading_works_while_loading_stalls(model, encoder, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Encoder, "load", lambda *_: release.wait() and encoder)
    rig = Rig(model, encoder)
    loading = asyncio.create_task(rig.reader.load())
    assert await rig.source(PLAIN) == "worker"
    assert await rig.source({"prompt": [1, 2]}, Api.COMPLETIONS) == "local"
    assert await rig.source({"prompt": ["a", "b"]}, Api.COMPLETIONS) == "estimate"
    assert rig.calls == 1
    release.set()
    await loading
    assert await rig.source(PLAIN) == "local"


async def test_a_failed_load_is_logged_once_and_retried(tmp_path, encoder, monkeypatch, caplog):
    monkeypatch.setattr(reader_module, "RELOAD_SECONDS", 0.001)
    rig = Rig(str(tmp_path / "late"), encoder)
    await rig.reader.load()
    assert "--tokenizer" in rig.reader.status
    await asyncio.sleep(0.02)
    write_model(tmp_path / "late")
    await until(lambda: rig.reader.encoder)
    assert caplog.text.count("--tokenizer") == 1
    await rig.reader.close()


def slots(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=400,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data(), api=st.sampled_from(Api))
def test_no_damaged_request_makes_it_raise(model, encoder, data, api):
    name = data.draw(st.sampled_from(sorted(REQUESTS[api])))
    body = json.loads(json.dumps(REQUESTS[api][name]))
    places = list(slots(body))
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = data.draw(st.sampled_from([None, -1, 1.5, "", "x", [], [[]], {}, {"a": 1}]))

    rig = Rig(model, encoder)
    rig.mode, rig.reader.encoder = "off", encoder
    try:
        encoder.encode(api, body)
        expected = "local"
    except Unsupported:
        expected = "estimate"
    assert asyncio.run(rig.source(body, api)) == expected
    assert opening(api, body) >= 0
