"""The shapes of replies, streams, usage and errors."""

from itertools import groupby

import anthropic
import openai
import pytest

from tests.contract.wire import API_KEY, BLOCK, BLOCKS, token_ids

QUESTION = "Tell a long story about the old house by the river. " * 3
MESSAGES = [{"role": "user", "content": QUESTION}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, ANTHROPIC = "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": MESSAGES, "max_tokens": 3, "temperature": 0},
    COMPLETIONS: {"prompt": QUESTION, "max_tokens": 3, "temperature": 0, "ignore_eos": True},
    RESPONSES: {"input": QUESTION, "max_output_tokens": 3, "temperature": 0},
    ANTHROPIC: {"messages": MESSAGES, "max_tokens": 3, "temperature": 0},
}


def rendered(worker, path):
    reply = worker.json(f"{path}/render", BODIES[path])
    return (reply[0] if path == COMPLETIONS else reply)["token_ids"]


def sizes(worker, path):
    """The prompt's tokens, and how many of them a repeat finds cached."""
    tokens = len(rendered(worker, path))
    assert tokens > BLOCK
    return tokens, (tokens - 1) // BLOCK * BLOCK


def names(frames):
    return [name for name, _ in groupby(name for name, _ in frames)]


@pytest.fixture
def client(worker):
    with openai.OpenAI(base_url=f"{worker.url}/v1", api_key=API_KEY, max_retries=0) as client:
        yield client


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_usage_is_a_last_chunk_only_on_request(worker, path):
    tokens, cached = sizes(worker, path)
    *plain, end = worker.stream(path, BODIES[path])
    assert end == ("", "[DONE]")
    assert not any(chunk.get("usage") for _, chunk in plain)
    assert plain[-1][1]["choices"][0]["finish_reason"] == "length"

    body = {**BODIES[path], "stream_options": {"include_usage": True}}
    *_, (_, last), end = worker.stream(path, body)
    assert end == ("", "[DONE]")
    assert last["choices"] == []
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (tokens, 3)
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == cached


def test_chat_stream_opens_with_the_role(worker):
    (_, first), *_ = worker.stream(CHAT, BODIES[CHAT])
    assert first["object"] == "chat.completion.chunk"
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}


def test_messages_stream_and_its_split_usage(worker):
    tokens, cached = sizes(worker, ANTHROPIC)
    full_blocks = tokens // BLOCK * BLOCK
    assert worker.json(ANTHROPIC, BODIES[ANTHROPIC])["usage"] == {
        "input_tokens": tokens - full_blocks,
        "output_tokens": 3,
        "cache_creation_input_tokens": full_blocks,
        "cache_read_input_tokens": 0,
    }
    frames = worker.stream(ANTHROPIC, BODIES[ANTHROPIC])
    assert names(frames) == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert all(name == data["type"] for name, data in frames)
    assert frames[0][1]["message"]["usage"]["cache_read_input_tokens"] == cached
    usage = frames[-2][1]["usage"]
    assert (usage["cache_read_input_tokens"], usage["output_tokens"]) == (cached, 3)


def test_responses_stream_ends_with_usage(worker):
    tokens, cached = sizes(worker, RESPONSES)
    cold = worker.json(RESPONSES, BODIES[RESPONSES])["usage"]["input_tokens_details"]
    assert (cold["cached_tokens"], cold["cache_write_tokens"]) == (0, tokens // BLOCK * BLOCK)
    frames = worker.stream(RESPONSES, BODIES[RESPONSES])
    assert [name.removeprefix("response.") for name in names(frames)] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "incomplete",
    ]
    assert [data["sequence_number"] for _, data in frames] == list(range(len(frames)))
    assert frames[0][1]["response"]["usage"] is None
    usage = frames[-1][1]["response"]["usage"]
    assert usage["input_tokens"] == tokens
    assert usage["input_tokens_details"]["cached_tokens"] == cached


def test_openai_client_on_chat(worker, client):
    whole = client.chat.completions.create(model=worker.model, **BODIES[CHAT])
    with client.chat.completions.create(model=worker.model, stream=True, **BODIES[CHAT]) as chunks:
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content != ""
    assert whole.usage.prompt_tokens_details.cached_tokens == 0


def test_openai_client_on_completions(worker, client):
    body = {"prompt": "The old house by the", "max_tokens": 3, "temperature": 0}
    whole = client.completions.create(model=worker.model, **body)
    with client.completions.create(model=worker.model, stream=True, **body) as chunks:
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text != ""


def test_openai_client_continues_a_stored_response(worker, client):
    first = client.responses.create(model=worker.model, **BODIES[RESPONSES])
    with client.responses.stream(model=worker.model, **BODIES[RESPONSES]) as events:
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == first.output_text != ""
    second = client.responses.create(
        model=worker.model, input="Go on.", previous_response_id=first.id, max_output_tokens=1
    )
    assert second.usage.input_tokens > first.usage.total_tokens
    assert second.usage.input_tokens_details.cached_tokens >= sizes(worker, RESPONSES)[1]


def test_anthropic_client(worker):
    body = {"model": worker.model, "messages": MESSAGES}
    options = {"max_tokens": 3, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=worker.url, auth_token=API_KEY, max_retries=0) as client:
        whole = client.messages.create(**body, **options)
        with client.messages.stream(**body, **options) as stream:
            assert stream.get_final_text() == whole.content[0].text != ""
        assert whole.stop_reason == "max_tokens"
        assert client.messages.count_tokens(**body).input_tokens == sizes(worker, ANTHROPIC)[0]


def test_renderers_agree_on_a_plain_conversation(worker):
    reply = worker.json("/tokenize", {"messages": MESSAGES})
    assert reply["count"] == len(reply["tokens"])
    for path in (CHAT, RESPONSES, ANTHROPIC):
        assert rendered(worker, path) == reply["tokens"]
    assert worker.json("/tokenize", {"prompt": QUESTION})["tokens"] == rendered(worker, COMPLETIONS)


@pytest.mark.parametrize(
    ("path", "change", "status", "param"),
    [
        (CHAT, {"model": "absent"}, 404, "model"),
        (COMPLETIONS, {"model": "absent"}, 404, "model"),
        (RESPONSES, {"model": "absent"}, 404, "model"),
        (CHAT, {"stream_options": {"include_usage": True}}, 400, "stream_options"),
        (CHAT, {"cache_salt": "a/b"}, 400, "cache_salt"),
        (CHAT, {"cache_salt": "a" * 129}, 400, "cache_salt"),
        (CHAT, {"messages": 7}, 400, None),
        (CHAT, {"max_tokens": 0}, 400, None),
        (CHAT, {"max_tokens": BLOCKS * BLOCK}, 400, None),
        (COMPLETIONS, {"prompt": token_ids(BLOCKS * BLOCK), "stream": True}, 400, "input_tokens"),
        (RESPONSES, {"previous_response_id": "resp_absent"}, 404, "response_id"),
        (f"{RESPONSES}/render", {"previous_response_id": "resp_absent"}, 400, None),
    ],
)
def test_openai_errors(worker, path, change, status, param):
    got, reply = worker.call(path, {**BODIES[path.removesuffix("/render")], **change})
    assert set(reply["error"]) == {"message", "type", "param", "code"}
    assert got == reply["error"]["code"] == status
    assert param in (None, reply["error"]["param"])


@pytest.mark.parametrize(
    ("change", "status", "kind"),
    [
        ({"model": "absent"}, 404, "not_found_error"),
        ({"max_tokens": BLOCKS * BLOCK}, 400, "invalid_request_error"),
    ],
)
def test_anthropic_errors(worker, change, status, kind):
    got, reply = worker.call(ANTHROPIC, {**BODIES[ANTHROPIC], **change})
    assert (got, reply["type"], reply["error"]["type"]) == (status, "error", kind)


def test_malformed_json_and_unknown_paths(worker):
    status, reply = worker.call(CHAT, '{"messages": [')
    assert status == reply["error"]["code"] == 400
    assert worker.call("/ready") == (404, {"detail": "Not Found"})


def test_the_key_is_a_bearer_token_and_guards_only_the_apis(worker):
    refused = (401, {"error": "Unauthorized"})
    assert worker.call("/v1/models", headers={}) == refused
    assert worker.call("/inference/v1/render_fingerprint", headers={}) == refused
    assert worker.call(ANTHROPIC, BODIES[ANTHROPIC], {"x-api-key": API_KEY}) == refused
    for path in ("/health", "/kv_event_sources"):
        assert worker.call(path, headers={})[0] == 200
