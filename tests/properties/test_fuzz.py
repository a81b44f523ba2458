"""A short run of the fuzzer, and what longer ones have found."""


import pytest

from warmroute.api import Api
from warmroute.proxy.answer import Answer

NESTED = b"\x91" * 50_000


@pytest.mark.parametrize("count", [-1, 10**400], ids=["negative", "huge"])
def test_an_impossible_count_is_no_usage(count):
    answer = Answer(Api.CHAT)
    answer.read_whole(b'{"usage":{"prompt_tokens":%d}}' % count)
    assert answer.usage is None
