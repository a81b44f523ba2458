import json

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from tests.properties.seeded import seeded
from warmroute.proxy.body import parse_body, with_fields

NAMES = st.sampled_from(["a", "priority", "é", '}"', ""])
TEXT = st.text('a{}",:\\\né🙂', max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)
SPACE = st.text(" \r\n\t", max_size=2)
# Spellings that decoding and encoding again would change.
SPELLED = st.sampled_from(["1.50", "1E2", "-0", '"\\/\\u0041"', '{"a":1, "a":2}']) | st.builds(
    json.dumps, VALUES, ensure_ascii=st.booleans(), indent=st.sampled_from([None, 1])
)


@seeded
@given(
    st.lists(st.tuples(NAMES, st.booleans(), SPELLED), max_size=5),
    SPACE,
    st.dictionaries(NAMES, VALUES | st.just(msgspec.UNSET), max_size=3),
)
def test_splicing_is_a_dict_update_that_keeps_the_other_values_bytes(members, space, fields):
    spelled = [
        space.join(["", json.dumps(name, ensure_ascii=escaped), ":", value, ""])
        for name, escaped, value in members
    ]
    raw = space.join(["", "{", ",".join(spelled), "}", ""]).encode()

    spliced = with_fields(raw, frozenset(parse_body(raw)), fields)

    wanted = {k: v for k, v in (json.loads(raw) | fields).items() if v is not msgspec.UNSET}
    assert json.loads(spliced) == wanted
    values = msgspec.json.decode(spliced, type=dict[str, msgspec.Raw])
    for name, value in {name: value for name, _, value in members}.items():
        assert name in fields or bytes(values[name]) == value.encode()
    # A second copy of a field that the router sets could be the one that a worker reads.
    names = [name for name, _ in json.loads(spliced, object_pairs_hook=list)]
    assert all(names.count(name) <= 1 for name in fields)
