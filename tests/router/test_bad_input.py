import json

import pytest

from tests.support.cluster import CHAT, chat, cluster, text

LIMIT = 500_000


@pytest.fixture
async def router(tokenizer):
    async with cluster(
        tokenizer, 1, {"max_body_bytes": LIMIT, "max_messages": 1000}, max_model_len=1000
    ) as running:
        yield running
        assert running.workers[0].target.load.resting == 0
        assert running.workers[0].target.cache.assumed_blocks == 0


def nested(depth):
    return b'{"model":"sim","a":' + b"[" * depth + b"]" * depth + b"}"


CASES = {
    "empty": (CHAT, b"", 400, "not valid JSON"),
    "cut off": (CHAT, b'{"model": "sim", "messages": [', 400, "not valid JSON"),
    "not UTF-8": (CHAT, b'{"model": "\xff"}', 400, "not valid JSON"),
    "half an emoji": (CHAT, chat("cut \ud83d"), 400, "half of a surrogate pair"),
    "an array": (CHAT, b"[]", 400, "must be a JSON object, not an array"),
    "no messages": (CHAT, {"model": "sim"}, 400, "`messages` is required"),
    "no message": (CHAT, chat(), 400, "must not be empty"),
    "messages text": (CHAT, chat(messages="Hi"), 400, "`messages` must be an array, not a string"),
    "message number": (CHAT, chat(messages=[1]), 400, "`messages[0]` must be an object"),
    "no role": (CHAT, chat(messages=[{"content": "Hi"}]), 400, "`messages[0].role` must be"),
    "content number": (CHAT, chat("Hi", 5), 400, "`messages[1].content` must be"),
    "model array": (CHAT, chat("Hi", model=["sim"]), 400, "`model` must be a string"),
    "stream text": (CHAT, chat("Hi", stream="yes"), 400, "`stream` must be a boolean"),
    "salt number": (CHAT, chat("Hi", cache_salt=1), 400, "`cache_salt` must be a string"),
    "many messages": (CHAT, chat(*["Hi"] * 1001), 400, "more than 1000 items (max_messages)"),
    "unknown model": (CHAT, chat("Hi", model="gpt"), 404, "`gpt` does not exist. Served: sim"),
    "deep": (CHAT, nested(200), 400, "nested more than 128 levels"),
    "very deep": (CHAT, nested(200_000), 400, "nested more than 128 levels"),
    "large": (CHAT, chat("x" * LIMIT), 413, f"limit of {LIMIT} bytes"),
    "no prompt": ("/v1/completions", {"model": "sim"}, 400, "`prompt` is required"),
    "input object": ("/v1/responses", {"model": "sim", "input": {}}, 400, "`input` must be"),
    "embeddings": ("/v1/embeddings", b"{", 400, "not valid JSON"),
    "anthropic json": ("/v1/messages", b"{", 400, "not valid JSON"),
    "anthropic model": ("/v1/messages", chat("Hi", model="claude"), 404, "`claude` does not exist"),
    "anthropic count": ("/v1/messages/count_tokens", b"nul", 400, "not valid JSON"),
}


@pytest.mark.parametrize(("path", "body", "status", "cause"), CASES.values(), ids=CASES)
async def test_bad_input_is_refused_by_name_in_the_apis_shape(router, path, body, status, cause):
    result = await router.post(body, path)
    assert result.status == status
    assert cause in result.json["error"]["message"]
    assert (result.json.get("type") == "error") == path.startswith("/v1/messages")
    assert result.headers["x-request-id"]
    assert not router.sims[0].received


async def test_a_body_of_unstated_length_is_cut_off_at_the_limit(router):
    async def chunks():
        for _ in range(20):
            yield b" " * 50_000

    async with router.http.post(router.url + CHAT, data=chunks()) as response:
        assert response.status == 413


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
async def test_a_workers_refusal_is_passed_on_and_leaves_no_trace(router, path):
    result = await router.post(chat(text(2000)), path)
    assert result.status == 400
    assert "context length" in result.json["error"]["message"]
    assert (result.json.get("type") == "error") == (path != CHAT)


@pytest.mark.parametrize(
    ("path", "template"),
    [
        (CHAT, chat("Hi", tools=["?"])),
        (CHAT, chat(["?"])),
        (CHAT, chat(messages=[{"role": "assistant", "tool_calls": "?"}])),
        ("/v1/messages", chat("Hi") | {"system": "?"}),
        ("/v1/responses", {"input": ["?"], "reasoning": "?"}),
        ("/v1/completions", {"prompt": ["?"]}),
    ],
)
async def test_odd_values_deeper_down_are_left_to_the_worker(tokenizer, path, template):
    async with cluster(tokenizer, 1, events="off") as running:
        running.sims[0].faults.status = 418
        for odd in (None, -1, "x", [], [None], [[1]], {}, {"type": 1}, [{"type": []}]):
            body = json.dumps(template).replace('"?"', json.dumps(odd)).encode()
            assert (await running.post(body, path)).status == 418, odd


async def test_a_prompt_far_past_the_context_is_not_tokenized(tokenizer):
    async with cluster(tokenizer, 1) as running:
        running.sims[0].faults.status = 400
        assert (await running.post(chat("word " * 1_000_000))).status == 400
        assert running.workers[0].reader.counts.total() == 0
