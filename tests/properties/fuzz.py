"""Mutates good input for each parser. A target raises only for what the router would not handle."""

import math
import re
from array import array
from contextlib import suppress
from random import Random
from types import SimpleNamespace

import msgspec

from tests.properties.streams import Streams
from tests.support.agent_requests import REQUESTS
from tests.support.events import Followed, batch, prompt, removed, stored
from warmroute.api import Api
from warmroute.fleet.client import WorkerClient
from warmroute.fleet.facts import parse_metrics
from warmroute.fleet.worker import Worker
from warmroute.index.follower import Batch
from warmroute.index.pool import sketch
from warmroute.proxy.answer import Answer
from warmroute.proxy.body import check_prompt, parse_body, with_fields
from warmroute.proxy.errors import ApiError, in_api_shape
from warmroute.replicas.books import Books
from warmroute.replicas.exchange import Exchange
from warmroute.replicas.news import News, Order, Rested, Woke, WorkerLoad
from warmroute.scheduling.request import Job
from warmroute.scheduling.scheduler import POLICIES, Scheduler
from warmroute.scheduling.target import Tiers
from warmroute.settings import Settings
from warmroute.tenants import Tenants

URL = "http://127.0.0.1:1"  # Only a name: nothing here opens a connection.
VALUES = [None, True, 0, -1, 2**64 - 1, 0.5, math.nan, math.inf, "", "x", b"", b"odd", [], [[]], {}]
NUMBERS = [b"-1", b"0", b"NaN", b"+Inf", b"1e999", b"9" * 400, b"null", b"[]", b'"1"', b""]
METRICS = b"""process_start_time_seconds 1.7e9
vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="90"} 1.0
vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="64",cpu_kv_cache_size_bytes="4096"} 1.0
vllm:generation_tokens_total{engine="0"} 5.0
vllm:kv_offload_tiering_read_bytes_total{engine="0"} 512.0
vllm:warmroute_pool_up 1.0
vllm:warmroute_pool_id 77.0
vllm:warmroute_pool_capacity_tokens 8000.0
"""


def mutate(rng, data, codec):
    """Changes a value if there is a codec to find one with, or a number, or any bytes."""
    kind = rng.random()
    if codec and kind < 0.6:
        return codec.encode(_swap(rng, codec.decode(data)))
    if kind < 0.75 and (numbers := list(re.finditer(rb"\d[\d.e]*", data))):
        start, end = rng.choice(numbers).span()
        return data[:start] + rng.choice(NUMBERS) + data[end:]
    for _ in range(rng.randint(1, 3)):
        at, source = rng.randint(0, len(data)), rng.randint(0, len(data))
        pieces = [rng.randbytes(1), b"", b"\n\n", data[source : source + 30]]
        put = rng.choice(pieces) * (2000 if rng.random() < 0.02 else 1)
        data = data[:at] + put + data[at + rng.choice((0, 1, 1, 8)) :]
    return data


def _swap(rng, value):
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.1:
        return rng.choice(VALUES)
    at = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if rng.random() < 0.1:
        del value[at]
    else:
        value[at] = _swap(rng, value[at])
    return value


def take_events(payload):
    worker = Followed()
    worker.send(stored([1, 2], range(8)))
    worker.follower.apply(Batch(1, payload))
    worker.match(range(20))
    for tier in (worker.cache, worker.host):
        # As the record does.
        for change in tier.snapshot():
            array("Q", [*change.hashes, *change.keys, change.parent or 0])
        tier.clear()
    assert len(worker.index) == 0


def take_answer(data):
    for api in (Api.CHAT, Api.RESPONSES):
        streamed, whole = Answer(api, hide_usage=True), Answer(api)
        streamed.feed(data)
        whole.read_whole(data)
        in_api_shape(api.path, 500, data)
        for answer in (streamed, whole):
            assert all(0 <= float(count or 0) < 2**64 for count in answer.usage or ())


def take_body(raw):
    with suppress(ApiError):
        body = parse_body(raw)
        for api in Api:
            with suppress(ApiError):
                check_prompt(body, api)
        for fields in ({"added": 1}, {"tools": []}):
            assert parse_body(with_fields(raw, frozenset(body), fields)) == body | fields


def take_metrics(text):
    with suppress(ValueError):
        metrics = parse_metrics(text)
        # The monitor takes any difference between two readings for a restart or for progress.
        again = parse_metrics(text)
        assert metrics.started == again.started and metrics.progress == again.progress
        assert math.isfinite(metrics.pool_read_tokens + metrics.capacity_tokens)


def take_news(data):
    scheduler = Scheduler(POLICIES["warmroute"](), Random(0), 60, 10)
    worker = Worker("w", WorkerClient(None, URL, None), scheduler.add_target("w"))
    scheduler.reset_target(worker.target, "m", 4, 1000)
    scheduler.set_tiers(worker.target, Tiers(pool_id=1, pool_tokens=1000))
    worker.id = "w"
    fleet = SimpleNamespace(scheduler=scheduler, workers=[worker], by_id={"w": worker})
    tenants = Tenants(Settings(workers=[URL], tenants={"t": {"keys": ["k"], "max_concurrent": 1}}))
    exchange = Exchange(None, Books(fleet, tenants, SimpleNamespace(obey=[].append)))
    exchange._hear([(b"1000000000000-0", {b"": data})] * 2)
    job = Job(model="m", prompt=prompt(range(20)), adapter=None, salt=None, opening=5)
    scheduler.submit(job, [worker.target], 1.0, 1.0)
    load = worker.target.load
    assert min(load.requests, load.tokens) >= 0 and math.isfinite(load.queue.others_done_at)


def targets(tokenizer):
    """By name: the target, its good inputs, and their codec."""
    events = [
        stored([3, 4], range(8, 16), 2, group_idx=0, kv_cache_spec_kind="full_attention"),
        stored([b"a" * 32], range(4), lora_name="a", extra_keys=[["a", "salt", ["image", 0]]]),
        stored([1, 9], [], medium="CPU"),
        stored([1], [], medium="STORAGE"),
        removed([2, 3]),
    ]
    news = News(
        "other",
        {"w": WorkerLoad(1, 100, 0.5, 0.1)},
        1,
        {"t": (1, 5)},
        [
            Rested("m", "w", (5, 6), 100, 10, 0.5, bytes(range(16)), sketch(list(range(20)))),
            Woke("m", 5),
            Rested("m", "w", (5, 7), 200, 10, 0.5, b"", None),
            Order(URL, True, [None, 1]),
        ],
    )
    bodies = [msgspec.json.encode(body) for named in REQUESTS.values() for body in named.values()]
    streams = Streams(tokenizer)
    answers = [b"".join(streams.events(api, ["a"])) for api in Api]
    answers += [ApiError(500, "it died").event(api) for api in Api]
    answers += [b'{"error":{"message":"no","code":500},"param":[[1]]}']
    return {
        "events": (take_events, [batch(1, *events).payload], msgspec.msgpack),
        "answer": (take_answer, answers, None),
        "body": (take_body, [body for body in bodies if len(body) < 3000], msgspec.json),
        "metrics": (take_metrics, [METRICS], None),
        "news": (take_news, [msgspec.msgpack.encode(news)], msgspec.msgpack),
    }


def fuzz(target, inputs, codec, seed, rounds):
    """The shortest input for each kind of exception."""
    rng, found = Random(seed), {}
    for good in inputs:
        target(good)
    for _ in range(rounds):
        data = mutate(rng, rng.choice(inputs), codec)
        try:
            target(data)
        except Exception as error:
            kind = f"{type(error).__name__}: " + re.sub(r"\d+", "N", str(error))[:40]
            found[kind] = min(found.get(kind, data), data, key=len)
    return found
