"""A plain blocking client for a worker's HTTP and ZMQ protocols. It uses no router code."""

import json
import random
import re
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import msgspec
import zmq

BLOCK = 32
BLOCKS = 16
API_KEY = "contract-key"
TIMEOUT = 120
CLEARED = {"type": "AllBlocksCleared"}


def token_ids(count, seed=0):
    return random.Random(seed).choices(range(300, 1000), k=count)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def of_type(kind, events):
    return [event for event in events if event["type"] == kind]


def hashes(kind, events):
    return [block for event in of_type(kind, events) for block in event["block_hashes"]]


class Client:
    def __init__(self, url, model):
        self.url = url
        self.model = model

    @contextmanager
    def open(self, path, body=None, headers=None):
        """GET, or POST if there is a body. Leaving the block closes the connection."""
        if isinstance(body, dict):
            body = json.dumps({"model": self.model, **body})
        headers = {"Authorization": f"Bearer {API_KEY}"} if headers is None else headers
        with closing(HTTPConnection(self.url.removeprefix("http://"), timeout=TIMEOUT)) as http:
            method = "GET" if body is None else "POST"
            http.request(method, path, body, {"Content-Type": "application/json", **headers})
            with http.getresponse() as response:
                yield response

    def call(self, path, body=None, headers=None):
        with self.open(path, body, headers) as response:
            return response.status, json.loads(response.read() or "null")

    def json(self, path, body=None):
        status, reply = self.call(path, body)
        assert status == 200, reply
        return reply

    def stream(self, path, body):
        """The (event name, data) pairs of a streamed reply."""
        with self.open(path, {**body, "stream": True}) as response:
            assert response.status == 200
            assert response.headers["Content-Type"].startswith("text/event-stream")
            text = response.read().decode()
        frames = re.findall(r"(?:event: (.*)\n)?data: (.*)\n\n", text)
        return [(name, data if data == "[DONE]" else json.loads(data)) for name, data in frames]

    def complete(self, prompt, max_tokens=1, **fields):
        """Run a completion and return its cached tokens."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **fields}
        return self.json("/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def sample(self, name):
        """The labels and value of a metric."""
        with self.open("/metrics") as response:
            text = response.read().decode()
        labels, value = re.search(rf"^{name}(\{{.*\}})? (\S+)$", text, re.MULTILINE).groups("")
        return dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value)

    def metric(self, name):
        return self.sample(f"vllm:{name}")[1]


class Subscriber:
    def __init__(self, client):
        self.client = client
        self.source = client.json("/kv_event_sources")["0"]
        self.messages = []  # The frames of each live batch since the last `collect` began.
        self.context = zmq.Context()
        self.socket = self.context.socket(zmq.SUB)
        self.socket.subscribe(b"")
        self.socket.rcvtimeo = TIMEOUT * 1000
        self.socket.connect(self.source["endpoint"])
        while not self.socket.poll(200):  # What is sent before the subscription arrives is lost.
            client.complete(token_ids(BLOCK + 1, seed=time.time()))

    def collect(self):
        """All events since the last call. It empties the cache, whose event marks the end."""
        wait_until(lambda: self.client.json("/reset_prefix_cache", "")["success"])
        self.client.complete(token_ids(2))  # The event is held until the engine next steps.
        self.messages, events = [], []
        while CLEARED not in events:
            self.messages.append(self.socket.recv_multipart())
            events += msgspec.msgpack.decode(self.messages[-1][-1])[1]
        return events[:-1]

    def replay(self, first):
        """Every reply to a replay request, with the one that ends it."""
        with self.context.socket(zmq.DEALER) as dealer:
            dealer.rcvtimeo = TIMEOUT * 1000
            dealer.connect(self.source["replay_endpoint"])
            dealer.send_multipart([b"", first.to_bytes(8)])
            replies = [dealer.recv_multipart()]
            while replies[-1][-1]:
                replies.append(dealer.recv_multipart())
            return replies

    def close(self):
        self.context.destroy(linger=0)
