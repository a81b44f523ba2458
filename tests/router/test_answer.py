from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmroute.api import Api
from warmroute.proxy.answer import Answer
from warmroute.proxy.errors import in_api_shape

TEXT = b'data: {"choices":[{"delta":{"content":"\\"usage\\":{ data: [DONE]"}}],"usage":null}\n\n'
USAGE = (
    b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":2,'
    b'"prompt_tokens_details":{"cached_tokens":4}}}\n\n'
)
DONE = b"data: [DONE]\n\n"


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(1, 290)), st.booleans())
def test_a_stream_reads_the_same_however_it_is_cut(cuts, hide):
    stream, answer = TEXT * 2 + USAGE + DONE, Answer(Api.CHAT, hide)
    bounds = [0, *sorted(cuts), len(stream)]
    passed = [answer.feed(stream[start:end]) for start, end in pairwise(bounds)]
    assert b"".join(passed) == (TEXT * 2 + DONE if hide else stream)
    assert all(part.endswith(b"\n\n") for part in passed if part)
    assert answer.usage == (9, 4, 2)
    assert answer.complete


def test_generated_text_cannot_pass_for_the_end():
    answer = Answer(Api.CHAT)
    answer.feed(TEXT)
    assert not answer.complete


def test_a_responses_stream_has_no_token_until_its_first_output():
    answer = Answer(Api.RESPONSES)
    answer.feed(
        b'event: response.created\ndata: {"response":{"id":"r1"},"type":"response.created"}\n\n'
    )
    assert (answer.has_token, answer.id) == (False, "r1")
    answer.feed(
        b'event: response.output_item.added\ndata: {"type":"response.output_item.added"}\n\n'
    )
    assert answer.has_token


def test_messages_usage_adds_the_cache_fields_to_the_input():
    answer = Answer(Api.MESSAGES)
    answer.feed(
        b'data: {"message":{"usage":{"input_tokens":5,"cache_read_input_tokens":128,'
        b'"cache_creation_input_tokens":64}}}\n\ndata: {"usage":{"output_tokens":7}}\n\n'
    )
    assert answer.usage == (197, 128, 7)


@pytest.mark.parametrize("body", [b"", b"<html>", b"[]", b'{"usage":{"prompt_tokens":"many"}}'])
def test_an_unreadable_answer_has_no_usage(body):
    answer = Answer(Api.CHAT)
    answer.read_whole(body)
    assert answer.usage is None


def test_a_workers_error_that_is_nested_too_deeply_still_gets_the_apis_shape():
    body = b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    assert in_api_shape("/v1/messages", 500, body).startswith(b'{"type":"error"')
