from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tests.prompt.tiny import added, metaspace, prepend, tokenizer_json
from warmroute.prompt.keys import chain_keys, pack_tokens
from warmroute.prompt.memo import Memo
from warmroute.prompt.segments import Segmenter, safe_cuts

PIPELINES = {"first": metaspace("first"), "always": metaspace("always"), "prepend": prepend()}
AWKWARD = [
    added("<e>"),
    added("<l>", lstrip=True),
    added("<r>", rstrip=True),
    added("<lr>", lstrip=True, rstrip=True),
    added("<n>", normalized=True, special=False),
    added("word", single_word=True),
    added("<in>"),
    added("<in>side"),
    added("[x]"),
    added("b[", special=False),
    added("\n\n", special=False),
]
NAMES = [token["content"] for token in AWKWARD]
TEXT = st.lists(st.sampled_from([*NAMES, "a", "b", " ", "\n", "side", "<", "語"]), max_size=12)


def build(pipeline=None, **options):
    tokenizer = Tokenizer.from_str(tokenizer_json(AWKWARD, pipeline)).compile()
    return tokenizer, Segmenter(tokenizer, " ".join(NAMES), **options)


def encode(segmenter, text, special=False, memo=None):
    memo = memo or Memo()
    return segmenter.tokenize(segmenter.split(text.encode(), special, 0, memo), memo)


@pytest.mark.parametrize("pipeline", PIPELINES)
@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    turns=st.lists(st.tuples(TEXT, st.integers(0, 6), st.booleans()), min_size=2, max_size=8),
    segment_bytes=st.sampled_from([0, 1, 9, 40]),
    cache_bytes=st.sampled_from([0, 3000, 1 << 20]),
    block_size=st.integers(1, 7),
    remembers=st.booleans(),
)
def test_incremental_equals_whole(
    pipeline, turns, segment_bytes, cache_bytes, block_size, remembers
):
    tokenizer, segmenter = build(
        PIPELINES[pipeline], segment_bytes=segment_bytes, cache_bytes=cache_bytes
    )
    text, memo = "", Memo() if remembers else None
    for pieces, rewritten, special in turns:
        text = text[: max(0, len(text) - rewritten)] + "".join(pieces)
        prompt = encode(segmenter, text, special, memo)
        ids = tokenizer.encode(text, add_special_tokens=special).ids
        assert prompt.packed == pack_tokens(ids)
        assert prompt.token_count == len(ids)
        for root, size in [(1, block_size), (2, block_size), (1, block_size + 1)]:
            assert list(prompt.keys(root, size)) == list(chain_keys(root, prompt.packed, size))
        for start in range(0, len(ids) + 2, 3):
            assert prompt.between(start, start + 5) == pack_tokens(ids[start : start + 5])


def test_cuts_only_at_tokens_that_nothing_can_overlap():
    tokenizer, _ = build()
    cuts = safe_cuts(tokenizer.added_tokens.values(), " ".join(NAMES))
    assert set(cuts) == {"<e>", "<l>", "<r>", "<lr>", "<in>side", "b["}


def test_a_later_turn_tokenizes_only_its_new_text_and_memory_stays_linear():
    _, segmenter = build(segment_bytes=500)
    text = ""
    for turn in range(100):
        message = f"{turn} {'ab ' * 300}<e>"
        text += message
        split = segmenter.split(text.encode(), False, 0, Memo())
        assert split.new_bytes == len(message)
        prompt = segmenter.tokenize(split, Memo())
        prompt.keys(0, 16)
    assert segmenter.segments.used_bytes < 3 * len(prompt.packed)


def test_caches_keep_their_bound_while_threads_share_them():
    tokenizer, segmenter = build(segment_bytes=20, cache_bytes=20_000)

    def agrees(n):
        text = f"{n % 7} {'ab ' * 9}<e>" * (n % 40)
        prompt = encode(segmenter, text)
        whole = pack_tokens(tokenizer.encode(text, add_special_tokens=False).ids)
        keys = list(chain_keys(n % 3, whole, 4))
        return prompt.packed == whole and list(prompt.keys(n % 3, 4)) == keys

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(200)))
    assert 0 < segmenter.segments.used_bytes <= 20_000
