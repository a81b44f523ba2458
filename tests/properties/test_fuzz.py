"""A short run of the fuzzer, and what longer ones have found."""

import math

import msgspec
import pytest

from tests.properties.fuzz import METRICS, fuzz, take_events, take_metrics, take_news, targets
from tests.support.events import Followed, batch, stored
from warmroute.api import Api
from warmroute.fleet.facts import parse_metrics
from warmroute.index.follower import Batch
from warmroute.proxy.answer import Answer
from warmroute.replicas.news import News, Rested, WorkerLoad, decode_news

NESTED = b"\x91" * 50_000


@pytest.mark.parametrize("parser", ["events", "answer", "body", "metrics", "news"])
def test_no_mutation_raises(tokenizer, parser):
    assert fuzz(*targets(tokenizer)[parser], seed=0, rounds=1000) == {}


def test_an_event_may_mix_both_forms_of_hash():
    take_events(batch(1, stored([3, b"digest"], range(8, 16), 2)).payload)


def test_a_batch_that_is_nested_too_deeply_is_unreadable():
    worker = Followed()
    worker.follower.apply(Batch(0, b"\x93\x00\x90" + NESTED))
    assert worker.follower.counts["unreadable"] == 1


@pytest.mark.parametrize("count", [-1, 10**400], ids=["negative", "huge"])
def test_an_impossible_count_is_no_usage(count):
    answer = Answer(Api.CHAT)
    answer.read_whole(b'{"usage":{"prompt_tokens":%d}}' % count)
    assert answer.usage is None


@pytest.mark.parametrize("value", [b"NaN", b"+Inf"])
def test_a_sample_that_is_not_finite_counts_as_absent(value):
    text = METRICS.replace(b"1.7e9", value).replace(b"8000.0", value).replace(b" 5.0", b" " + value)
    metrics = parse_metrics(text)
    assert (metrics.started, metrics.progress, metrics.capacity_tokens) == (None, 0, 90 * 16)


def test_a_label_may_be_too_long_for_a_float():
    take_metrics(METRICS.replace(b'"64"', b'"%d"' % 10**400))


@pytest.mark.parametrize(
    ("load", "turn_seconds", "keys"),
    [
        ((-1, 0, 0, 0), 0, b""),
        ((1, 0, math.inf, 0), 0, b""),
        ((1, 0, 0, 0), math.nan, b""),
        ((1, 0, 0, 0), 0, b"odd"),
    ],
)
def test_impossible_news_is_refused_whole(load, turn_seconds, keys):
    rested = msgspec.to_builtins(Rested("m", "w", (5,), 9, 0, turn_seconds, b"", None))
    news = News("other", {"w": WorkerLoad(*load)}, 0, {}, [[*rested[:-2], keys, None]])
    with pytest.raises(msgspec.DecodeError):
        decode_news(msgspec.msgpack.encode(news))


def test_news_that_is_nested_too_deeply_is_passed_over():
    take_news(b"\x96\xa1a\x80\x00\x80\x90" + NESTED)
