"""Discovery, metrics, and what happens to requests in progress."""

import time
from contextlib import ExitStack

from tests.contract.conftest import MAX_RUNNING
from tests.contract.wire import BLOCK, BLOCKS, token_ids, wait_until

LONG_REPLY = (BLOCKS - 3) * BLOCK


def start_long_request(worker):
    body = {"prompt": token_ids(BLOCK + 1), "max_tokens": LONG_REPLY, "ignore_eos": True}
    return worker.open("/v1/completions", {**body, "stream": True})


def test_discovery(worker):
    assert worker.call("/health") == worker.call("/health_generate") == (200, None)
    assert worker.json("/version")["version"].startswith("0.36.")
    (model,) = worker.json("/v1/models")["data"]
    assert (model["id"], model["parent"]) == (worker.model, None)
    assert model["root"]
    assert model["max_model_len"] == (BLOCKS - 1) * BLOCK
    source = worker.json("/kv_event_sources")["0"]
    assert (source["enable_kv_cache_events"], source["publisher"]) == (True, "zmq")
    assert source["buffer_steps"] == 10_000
    fingerprint = worker.json("/inference/v1/render_fingerprint")
    assert fingerprint["render_fingerprint"].startswith("rf1:")
    assert ";renderer=hf" in fingerprint["render_fingerprint"]
    assert len(fingerprint["manifest"]["files"]["tokenizer.json"]) == 64


def test_metrics_describe_the_process_and_its_cache(worker):
    assert 0 < time.time() - worker.sample("process_start_time_seconds")[1] < 86_400
    labels, _ = worker.sample("vllm:cache_config_info")
    assert labels["block_size"] == str(BLOCK)
    assert labels["num_gpu_blocks"] == str(BLOCKS)
    assert labels["kv_cache_size_tokens"] == str(BLOCKS * BLOCK)
    assert labels["enable_prefix_caching"] == "True"
    labels, _ = worker.sample("vllm:num_requests_running")
    assert labels == {"engine": "0", "model_name": worker.model}


def test_counters_are_in_tokens_and_an_idle_cache_is_unused(worker):
    growth = {
        "prompt_tokens_total": 2 * (BLOCK + 5),
        "prefix_cache_queries_total": 2 * (BLOCK + 5),
        "prefix_cache_hits_total": BLOCK,
        "generation_tokens_total": 4,
    }
    expected = {name: worker.metric(name) + more for name, more in growth.items()}
    for _ in range(2):
        worker.complete(token_ids(BLOCK + 5), max_tokens=2)
    wait_until(lambda: worker.metric("kv_cache_usage_perc") == 0)
    assert {name: worker.metric(name) for name in growth} == expected


def test_leaving_aborts_the_request_and_keeps_its_blocks(worker):
    before = worker.metric("generation_tokens_total")
    with start_long_request(worker) as response:
        assert response.readline().startswith(b"data: ")
        wait_until(lambda: worker.metric("num_requests_running") == 1)
        assert worker.metric("kv_cache_usage_perc") >= 1.99 / (BLOCKS - 1)
        assert worker.json("/reset_prefix_cache", "") == {"success": False}
    wait_until(lambda: worker.metric("num_requests_running") == 0)
    assert worker.metric("kv_cache_usage_perc") == 0
    assert worker.metric("generation_tokens_total") - before < LONG_REPLY
    assert worker.complete(token_ids(BLOCK + 1)) == BLOCK


def test_headers_and_response_created_do_not_wait_for_prefill(worker):
    with ExitStack() as stack:
        for _ in range(MAX_RUNNING):
            stack.enter_context(start_long_request(worker)).readline()
        body = {"input": "Hello", "max_output_tokens": 1, "stream": True}
        response = stack.enter_context(worker.open("/v1/responses", body))
        assert response.readline() == b"event: response.created\n"
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "stream": True}
        assert stack.enter_context(worker.open("/v1/chat/completions", body)).status == 200
        wait_until(lambda: worker.metric("num_requests_waiting") >= 2)
