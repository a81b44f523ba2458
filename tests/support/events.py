"""KV event batches written by hand, and the parts of the index that take them."""

import msgspec

from warmroute.index.follower import Batch, Follower
from warmroute.index.view import Index
from warmroute.prompt.keys import pack_tokens
from warmroute.prompt.prompt import WholePrompt

BLOCK = 4


def prompt(tokens):
    return WholePrompt(pack_tokens(tokens))


def stored(hashes, tokens, parent=None, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": list(tokens),
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    } | fields


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"} | fields


def batch(sequence, *events, timestamp=0.5):
    return Batch(sequence, msgspec.msgpack.encode([timestamp, events, 0]))


class Followed:
    """One worker's cache in an index of its own."""

    def __init__(self, block_size=BLOCK, capacity=10_000):
        self.index = Index()
        self.cache, self.host, self.pool = self.index.add_cache(), self.index.add_cache(), None
        self.cache.reset("model", block_size, capacity)
        self.follower = Follower(self.cache, self.host)

    def send(self, *events):
        self.follower.apply(batch(self.follower.next_sequence, *events))

    def match(self, tokens, adapter=None, salt=None):
        return self.index.lookup(prompt(tokens), adapter, salt).matches([self], 0.0)[0]

    def blocks(self, tokens, **identity):
        return self.match(tokens, **identity).blocks

    def compute(self, tokens):
        self.cache.fulfil(self.claim(tokens))

    def claim(self, tokens):
        return self.cache.claim(self.match(tokens).keys)
