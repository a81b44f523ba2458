"""Short prompts for real workers that use the pool, with their right answers."""

import json
import random
from urllib.request import Request, urlopen

from tests.support.pool import MIB, metric, pool_flags, wait_for
from tests.support.vllm import SERVED, Worker

BLOCK = 32
BLOCKS = 4
CACHED = BLOCK * BLOCKS


def worker(url, *flags, block_size=BLOCK, **options):
    flags = [*pool_flags(url, cpu_bytes=64 * MIB, refresh_seconds=1), *flags]
    return Worker(*flags, block_size=block_size, **options)


def post(worker, path, body=None):
    data, headers = json.dumps(body).encode(), {"content-type": "application/json"}
    with urlopen(Request(worker.url + path, data, headers), timeout=300) as response:
        assert response.status == 200
        return response.read()


def ask(worker, prompt, model=SERVED, **params):
    """The greedy output with its log-probabilities, and how many tokens were not computed."""
    body = {"model": model, "prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 1}
    body |= {"ignore_eos": True, "kv_transfer_params": params}
    reply = json.loads(post(worker, "/v1/completions", body))
    choice, details = reply["choices"][0], reply["usage"]["prompt_tokens_details"] or {}
    return (choice["text"], choice["logprobs"]["token_logprobs"]), details.get("cached_tokens", 0)


def forget(worker):
    """Empty the worker's own caches, device and host."""
    wait_for(lambda: b"false" not in post(worker, "/reset_prefix_cache?reset_external=true"))


def new_prompt():
    return random.choices(range(1000, 20000), k=CACHED + 5)


def gauge(worker, name):
    return metric(worker, f"warmroute_pool_{name}")


class Conversation:
    """A prompt that `writer` has put in the store, and its right answers."""

    def __init__(self, store, writer, **params):
        before = store.blocks()
        self.prompt = new_prompt()
        # Rounding depends on the batch's shape, so a hit and a recompute have a reference each.
        self.computed = ask(writer, self.prompt, **params)
        self.loaded = ask(writer, self.prompt)
        assert (self.computed[1], self.loaded[1]) == (0, CACHED)
        wait_for(lambda: len(store.blocks() - before) >= BLOCKS)
        wait_for(lambda: not metric(writer, "kv_offload_tiering_active_cascade_jobs"))
        self.blocks = store.blocks() - before

    def assert_loads(self, store, reader):
        wait_for(lambda: self.blocks <= store.blocks())
        forget(reader)
        assert ask(reader, self.prompt) == self.loaded


def wait_until_up(*workers):
    wait_for(lambda: all(gauge(worker, "up") for worker in workers))
