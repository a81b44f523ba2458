"""The follower against a plain engine that keeps a count of copies for each prefix."""

from collections import Counter
from hashlib import sha256
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from tests.properties.seeded import seeded
from tests.support.events import BLOCK, Followed, removed, stored

DEPTH = 3
IDENTITIES = [(None, None), ("tuned", None), (None, "tuned"), ("tuned", "salt")]
PROMPTS = list(product(IDENTITIES, product((1, 2), repeat=DEPTH)))
STEPS = st.lists(
    st.tuples(
        st.sampled_from(["compute"] * 6 + ["evict"] * 5 + ["offload", "drop", "clear"]),
        st.sampled_from(PROMPTS[:2]) | st.sampled_from(PROMPTS),
        st.integers(0, DEPTH - 1),
        st.booleans(),
    ),
    min_size=10,
    max_size=60,
)


def tokens(blocks):
    return [token for token in blocks for _ in range(BLOCK)]


class Engine:
    """A block is its identity and the whole prefix up to it. Each step returns its events."""

    def __init__(self, byte_hashes, hybrid):
        self.gpu, self.host = Counter(), set()
        self._byte_hashes = byte_hashes
        self._hybrid = hybrid

    def depth(self, identity, blocks, *tiers):
        """Each tier goes on from where the one before it stopped."""
        depth = 0
        for tier in tiers:
            while depth < DEPTH and (identity, blocks[: depth + 1]) in tier:
                depth += 1
        return depth

    def compute(self, identity, blocks, at):
        """It may start before the end of the hit, which makes second copies."""
        start = min(at, self.depth(identity, blocks, self.gpu))
        made = [(identity, blocks[: end + 1]) for end in range(start, DEPTH)]
        self.gpu.update(made)
        adapter, salt = identity
        extra = [[adapter] if adapter else [] for _ in made]
        extra[0] += [salt] if salt and not start else []
        event = stored(
            [self._hash(block) for block in made],
            tokens(blocks[start:]),
            self._hash((identity, blocks[:start])) if start else None,
            lora_name=adapter,
            extra_keys=[keys or None for keys in extra],
            group_idx=1,
        )
        window = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
        dropped = removed(event["block_hashes"], group_idx=0)
        return [event | window, event, dropped] if self._hybrid else [event]

    def evict(self, identity, blocks, at):
        if (block := (identity, blocks[: at + 1])) not in self.gpu:
            return []
        self.gpu -= Counter([block])
        return [removed([self._hash(block)], group_idx=1)]

    def offload(self, identity, blocks, _):
        held = [(identity, blocks[: at + 1]) for at in range(DEPTH)]
        self.host.update(held := [block for block in held if block in self.gpu])
        return [stored([self._hash(block)], [], medium="CPU", group_idx=1) for block in held]

    def drop(self, identity, blocks, at):
        self.host.discard(block := (identity, blocks[: at + 1]))
        return [removed([self._hash(block)], medium="CPU", group_idx=1)]

    def clear(self, *_):
        self.gpu.clear()
        return [{"type": "AllBlocksCleared"}]

    def _hash(self, block):
        digest = sha256(repr(block).encode()).digest()
        return digest if self._byte_hashes else int.from_bytes(digest[-8:])


@seeded
@given(STEPS, st.booleans(), st.booleans())
def test_the_index_holds_what_the_engine_does(steps, byte_hashes, hybrid):
    engine, worker, unsent = Engine(byte_hashes, hybrid), Followed(), []
    for action, (identity, blocks), at, ends_batch in steps:
        unsent += getattr(engine, action)(identity, blocks, at)
        if ends_batch:
            worker.send(*unsent)
            unsent.clear()
    worker.send(*unsent)

    assert worker.cache.confirmed_blocks == len(engine.gpu)
    assert worker.host.confirmed_blocks == len(engine.host)
    for identity, blocks in PROMPTS:
        match = worker.match([*tokens(blocks), 0], *identity)
        assert match.blocks == engine.depth(identity, blocks, engine.gpu)
        assert match.host_tokens == BLOCK * engine.depth(identity, blocks, engine.gpu, engine.host)
