"""A short run of the fuzzer, and what longer ones have found."""


import pytest

from tests.properties.fuzz import METRICS, take_events, take_metrics
from tests.support.events import Followed, batch, stored
from warmroute.api import Api
from warmroute.fleet.facts import parse_metrics
from warmroute.index.follower import Batch
from warmroute.proxy.answer import Answer

NESTED = b"\x91" * 50_000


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
