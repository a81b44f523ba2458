from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.properties.seeded import seeded
from tests.properties.streams import CACHED_TOKENS, PROMPT_TOKENS, Streams
from warmroute.api import Api
from warmroute.proxy.answer import Answer
from warmroute.proxy.errors import ApiError

LOOKALIKES = ["\n\ndata: [DONE]\n\n", '"usage":{', '"error": {', "\nevent: message_stop", "é🙂\\"]
PIECES = st.lists(st.sampled_from(LOOKALIKES), min_size=1, max_size=4)
SIZES = st.lists(st.integers(1, 4) | st.integers(1, 2000), min_size=1, max_size=8)
KEEP_ALIVE = b": ping\n\n"


@pytest.fixture(scope="module")
def streams(tokenizer):
    return Streams(tokenizer)


def relay(answer, stream, sizes):
    passed, start = [], 0
    for size in cycle(sizes):
        if start >= len(stream):
            break
        passed.append(answer.feed(stream[start : start + size]))
        start += size
    assert all(part.endswith(b"\n\n") for part in passed if part)
    return b"".join(passed)


@pytest.mark.parametrize("api", Api)
@seeded
@given(pieces=PIECES, sizes=SIZES, hide=st.booleans(), pings=st.sets(st.integers(0, 12)))
def test_a_whole_stream_reads_the_same_however_it_is_cut(streams, api, pieces, sizes, hide, pings):
    events = streams.events(api, pieces)
    hide &= api in (Api.CHAT, Api.COMPLETIONS)
    hidden = events[-2] if hide else None
    for at in sorted(pings):
        events.insert(at, KEEP_ALIVE)
    answer = Answer(api, hide)

    passed = relay(answer, b"".join(events), sizes)

    assert passed == b"".join(event for event in events if event != hidden)
    assert answer.usage == (PROMPT_TOKENS, CACHED_TOKENS, len(pieces))
    assert (answer.complete, answer.has_token, answer.failure) == (True, True, None)
    assert answer.id == "made"


@pytest.mark.parametrize("api", Api)
@seeded
@given(pieces=PIECES, sizes=SIZES, missing=st.integers(1, 20) | st.integers(1, 3000))
def test_a_broken_stream_passes_on_whole_events_and_is_never_complete(
    streams, api, pieces, sizes, missing
):
    received = b"".join(streams.events(api, pieces))[:-missing]
    answer = Answer(api)
    assert relay(answer, received, sizes) == b"".join(received.rpartition(b"\n\n")[:2])
    assert not answer.complete


@pytest.mark.parametrize("api", Api)
@seeded
@given(pieces=PIECES, sizes=SIZES, kept=st.integers(0, 2))
def test_an_error_event_is_found_however_it_is_cut(streams, api, pieces, sizes, kept):
    stream = b"".join(streams.events(api, pieces)[:kept]) + ApiError(500, "it died").event(api)
    answer = Answer(api)
    assert relay(answer, stream, sizes) == stream
    assert answer.complete
    assert (answer.failure.status, answer.failure.message) == (500, "it died")


@seeded
@given(sizes=SIZES, ping=st.booleans())
def test_a_response_is_known_by_its_id_before_its_first_token(streams, sizes, ping):
    opening = b"".join(streams.events(Api.RESPONSES, ["a"])[:2])
    answer = Answer(Api.RESPONSES)
    relay(answer, KEEP_ALIVE * ping + opening, sizes)
    assert (answer.id, answer.has_token) == ("made", False)
