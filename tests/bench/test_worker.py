"""The simulated worker's options and faults. Its protocols are tested in tests/contract."""

import asyncio
import math
from contextlib import AsyncExitStack

import aiohttp
import msgspec
import openai
import pytest
import zmq.asyncio
from tokenizers import Tokenizer

from warmroute.prompt.keys import chain_keys, pack_tokens, root_key
from warmroute_bench.traffic.words import WORDS
from warmroute_bench.worker import SimPool, SimWorker, WorkerConfig

BLOCK = 16
PROMPT = list(range(300, 301 + 3 * BLOCK))
MESSAGES = [{"role": "user", "content": "read the file"}]


class Rig:
    def __init__(self, worker, session, context):
        self.worker, self.session, self.context = worker, session, context

    async def call(self, path, **body):
        method = "POST" if body else "GET"
        async with self.session.request(method, self.worker.url + path, json=body or None) as reply:
            text = await reply.text()
            return reply.status, msgspec.json.decode(text) if text.startswith("{") else text

    async def complete(self, prompt=PROMPT, **fields):
        _, reply = await self.call("/v1/completions", prompt=prompt, max_tokens=1, **fields)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    async def replay(self, wanted):
        """The events of each buffered batch by sequence number, once `wanted` is there."""
        batches = {}
        with self.context.socket(zmq.DEALER) as dealer:
            dealer.connect(self.worker.endpoints.replay)
            while wanted not in batches:
                await dealer.send_multipart([b"", bytes(8)])
                batches = {}
                while (frames := await dealer.recv_multipart())[-1]:
                    batches[int.from_bytes(frames[2])] = msgspec.msgpack.decode(frames[3])[1]
        return batches


@pytest.fixture
async def start(model_folder):
    async with AsyncExitStack() as stack:

        async def start(pool=None, **options):
            config = WorkerConfig(**{"block_size": BLOCK, "speed": math.inf, **options})
            worker = await stack.enter_async_context(SimWorker(model_folder, config, pool))
            connector = aiohttp.TCPConnector(force_close=True)
            session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
            context = zmq.asyncio.Context()
            stack.callback(context.destroy, linger=0)
            return Rig(worker, session, context)

        yield start


def test_the_tokenizer_has_whole_words_and_encodes_any_text(model_folder):
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json")).compile()
    assert len(tokenizer.encode(" ".join(WORDS)).ids) == len(WORDS)
    text = "東京 naïve 🙂\r\n\t" + "".join(map(chr, range(256)))
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


async def test_a_reply_is_cached_for_the_next_turn(start):
    rig = await start()
    _, first = await rig.call("/v1/chat/completions", messages=MESSAGES, max_tokens=100)
    history = [*MESSAGES, first["choices"][0]["message"], *MESSAGES]
    _, second = await rig.call("/v1/chat/completions", messages=history)
    computed = first["usage"]["total_tokens"] - 1
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == computed // BLOCK * BLOCK
    assert second["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("events", ["bind", "connect"])
async def test_dropped_batches_leave_a_gap_that_replay_fills(start, events):
    rig = await start(events=events)
    with rig.context.socket(zmq.SUB) as live:
        live.subscribe(b"")
        (live.connect if events == "bind" else live.bind)(rig.worker.endpoints.live)
        sent = 0
        while not await live.poll(100):
            await rig.complete(cache_salt=f"s{sent}")
            sent += 1
        await rig.replay(sent - 1)
        rig.worker.faults.drop_events = 2
        for salt in "abc":
            await rig.complete(cache_salt=salt)
        while (sequence := int.from_bytes((await live.recv_multipart())[1])) < sent:
            pass
    assert sequence == sent + 2
    assert list(await rig.replay(sequence)) == list(range(sent + 3))


async def test_delayed_events_come_after_the_reply(start):
    rig = await start()
    rig.worker.faults.event_delay = 0.3
    began = asyncio.get_running_loop().time()
    await rig.complete()
    await rig.replay(0)
    assert asyncio.get_running_loop().time() - began >= 0.29


async def test_replay_keeps_only_the_last_batches(start):
    rig = await start(replay_batches=2)
    for salt in "abcd":
        await rig.complete(cache_salt=salt)
    assert list(await rig.replay(3)) == [2, 3]


@pytest.mark.parametrize("events", ["bind", "connect"])
async def test_restart_keeps_addresses_and_nothing_else(start, events):
    rig = await start(events=events)
    metrics, sources = await rig.call("/metrics"), await rig.call("/kv_event_sources")
    url = rig.worker.url
    for salt in "ab":
        await rig.complete(cache_salt=salt)
    await rig.worker.restart()
    assert (rig.worker.url, await rig.call("/kv_event_sources")) == (url, sources)
    lines = zip(metrics[1].splitlines(), (await rig.call("/metrics"))[1].splitlines(), strict=True)
    assert [old.split()[0] for old, new in lines if old != new] == ["process_start_time_seconds"]
    assert await rig.complete(cache_salt="a") == 0
    assert list(await rig.replay(0)) == [0]


async def test_stopping_breaks_open_streams(start):
    rig = await start()
    rig.worker.faults.freeze = True
    body = {"prompt": PROMPT, "stream": True}
    async with rig.session.post(f"{rig.worker.url}/v1/completions", json=body) as reply:
        await rig.worker.stop()
        with pytest.raises(aiohttp.ClientError):
            await reply.read()


async def test_hashes_are_large_and_not_the_routers_keys(start):
    rig = await start()
    await rig.complete()
    hashes = (await rig.replay(0))[0][0]["block_hashes"]
    keys = chain_keys(root_key("sim"), pack_tokens(PROMPT), BLOCK)
    assert min(hashes) >= 2**63
    assert not {key | 1 << 63 for key in keys} & set(hashes)


async def test_hybrid_groups_with_byte_hashes(start):
    rig = await start(hybrid=True, byte_hashes=True, capacity_tokens=5 * BLOCK)
    await rig.complete()
    await rig.complete(cache_salt="other")
    batches = await rig.replay(1)
    window, full = batches[0]
    assert (window["kv_cache_spec_kind"], window["group_idx"]) == ("sliding_window", 0)
    assert (full["kv_cache_spec_kind"], full["group_idx"]) == ("full_attention", 1)
    assert window["token_ids"] == full["token_ids"] == PROMPT[:-1]
    assert window["block_hashes"] == full["block_hashes"][1:]
    assert {len(block) for block in full["block_hashes"]} == {32}
    assert [event["group_idx"] for event in batches[1][:-2]] == [0, 1, 0, 1, 1]


async def test_aliases_share_the_cache_and_adapters_do_not(start):
    rig = await start(aliases=("other",), adapters=("tuned",))
    cached = [await rig.complete(model=name, cache_salt="s") for name in ("sim", "other", "tuned")]
    assert cached == [0, 3 * BLOCK, 0]
    (event,) = (await rig.replay(1))[1]
    assert event["lora_name"] == "tuned"
    assert event["extra_keys"] == [["tuned", "s"], ["tuned"], ["tuned"]]
    cards = (await rig.call("/v1/models"))[1]["data"]
    assert {c["id"]: c["parent"] for c in cards} == {"sim": None, "other": None, "tuned": "sim"}
    assert cards[0]["root"] == str(rig.worker.tokenizer)


async def test_a_worker_started_without_the_optional_flags(start):
    rig = await start(events="off", render=False, usage_details=False)
    assert await rig.call("/kv_event_sources") == (200, {})
    assert (await rig.call("/v1/chat/completions/render", messages=MESSAGES))[0] == 403
    _, chat = await rig.call("/v1/chat/completions", messages=MESSAGES)
    assert chat["usage"]["prompt_tokens_details"] is None
    _, first = await rig.call("/v1/responses", input="hello")
    assert (await rig.call("/v1/responses", input="hi", previous_response_id=first["id"]))[0] == 404


async def test_embeddings_with_the_official_client(start):
    rig = await start()
    async with openai.AsyncOpenAI(base_url=f"{rig.worker.url}/v1", api_key="none") as client:
        reply = await client.embeddings.create(model="sim", input=["one two", "red", "red"])
    first, second, third = (item.embedding for item in reply.data)
    assert first != second == third
    assert reply.usage.prompt_tokens == 4


@pytest.mark.parametrize(("fault", "probes_answer"), [("freeze", True), ("hang", False)])
async def test_stalls_last_until_cleared(start, fault, probes_answer):
    rig = await start()
    setattr(rig.worker.faults, fault, True)
    request, probe = asyncio.create_task(rig.complete()), asyncio.create_task(rig.call("/health"))
    if probes_answer:
        await probe
    await asyncio.sleep(0.2)
    assert (request.done(), probe.done()) == (False, probes_answer)
    setattr(rig.worker.faults, fault, False)
    assert await asyncio.gather(request, probe) == [0, (200, "")]


async def test_a_failing_status_spares_probes(start):
    rig = await start()
    rig.worker.faults.status = 503
    status, reply = await rig.call("/v1/completions", prompt=PROMPT)
    assert status == reply["error"]["code"] == 503
    assert (await rig.call("/health"))[0] == 200


@pytest.mark.parametrize("stream", [True, False])
async def test_a_reset_comes_after_the_headers(start, stream):
    rig = await start()
    rig.worker.faults.reset_mid_body = True
    body = b'{"prompt": "one two",  "stream": %b}' % msgspec.json.encode(stream)
    async with rig.session.post(f"{rig.worker.url}/v1/completions", data=body) as reply:
        assert reply.status == 200
        with pytest.raises(aiohttp.ClientError):
            await reply.read()
    assert rig.worker.received[-1].body == body


async def test_a_client_that_leaves_before_any_byte_aborts(start):
    rig = await start()
    rig.worker.faults.freeze = True
    request = asyncio.create_task(rig.complete())
    while not rig.worker.engine.waiting:
        await asyncio.sleep(0.01)
    request.cancel()
    while rig.worker.engine.waiting:
        await asyncio.sleep(0.01)
    assert rig.worker.engine.totals.aborted == 1


async def test_tiers_announce_each_block_and_the_host_tier_its_removals(start):
    pool = SimPool(100 * BLOCK, 1e9, block_size=BLOCK)
    rig = await start(pool, host_tokens=3 * BLOCK)
    await rig.complete()
    await rig.replay(1)
    await rig.complete(prompt=PROMPT[::-1])
    gpu, *events = [event for batch in (await rig.replay(3)).values() for event in batch]
    hashes = gpu["block_hashes"]
    for medium in ("CPU", "STORAGE"):
        stored = [event for event in events if event["medium"] == medium][:3]
        assert [event["block_hashes"] for event in stored] == [[one] for one in hashes]
        assert [event["parent_block_hash"] for event in stored] == [None, *hashes[:2]]
        assert [token for event in stored for token in event["token_ids"]] == PROMPT[:-1]
    [removed] = [event for event in events if event["type"] == "BlockRemoved"]
    assert (removed["medium"], removed["block_hashes"]) == ("CPU", hashes[::-1])
