"""Options, retention marks and weight fingerprints."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import warmroute_pool
from warmroute_pool.options import ConfigError, read_options
from warmroute_pool.retention import MAX_SECONDS, Calendar, read_marks, retention_at
from warmroute_pool.weights import fingerprint

URL = "redis://127.0.0.1:1"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "WARMROUTE_POOL_URL"),
        ({"url": URL, "timeout": 1}, "unknown field `timeout`.*timeout_seconds"),
        ({"url": URL, "threads": 0}, "threads"),
        ({"url": URL, "retention_share": "half"}, "retention_share"),
        ({"url": "store:6379"}, "must look like redis://"),
        ({"url": "redis://:s3cret/word@store"}, "percent-encoded"),
    ],
)
def test_a_bad_option_is_named(monkeypatch, given, message):
    monkeypatch.delenv("WARMROUTE_POOL_URL", raising=False)
    with pytest.raises(ConfigError, match=message) as caught:
        read_options(given)
    assert "s3cret" not in str(caught.value)


def test_the_url_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("WARMROUTE_POOL_URL", URL)
    assert read_options({}).url == URL
    assert read_options({"url": f"{URL}/2"}).url == f"{URL}/2"


def test_another_vllm_release_is_refused(tmp_path):
    (tmp_path / "vllm-0.37.0.dist-info").mkdir()
    (tmp_path / "vllm-0.37.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.37.0\n")
    path = os.pathsep.join([str(tmp_path), str(Path(warmroute_pool.__file__).parents[1])])
    command = [sys.executable, "-c", "import warmroute_pool.spec"]
    result = subprocess.run(command, env={"PYTHONPATH": path}, capture_output=True, text=True)
    assert "this is 0.37.0. Install 'vllm==0.36.*'" in result.stderr


def test_a_block_gets_the_longest_mark_that_covers_it():
    marks = read_marks([[1024, 3600], [2048, 0.5], [512, 60], [128, 1e300]])
    asked = [retention_at(marks, position) for position in (128, 512, 1024, 1152, 2176)]
    assert asked == [MAX_SECONDS * 1000, 3_600_000, 3_600_000, 500, 0]


@pytest.mark.parametrize(
    "field",
    [
        "1024",
        {"1024": 60},
        [1024, 60],
        [[1024]],
        [[1024, "60"]],
        [[-1, 60]],
        [[1024, -1]],
        [[True, 60]],
        [[1024, float("nan")]],
        [[1024, 10**400]],
        [[1024, 60]] * 65,
    ],
)
def test_malformed_marks(field):
    assert read_marks(field) is None


@given(st.recursive(st.none() | st.integers() | st.floats() | st.text(), st.lists))
def test_no_field_raises_or_passes_the_limit(field):
    assert 0 <= retention_at(read_marks(field) or [], 1) <= MAX_SECONDS * 1000


@given(st.integers(0, 10**6), st.integers(0, 10**6), st.integers(0, 10**7), st.integers(0, 10**7))
def test_eviction_order(now, left, position, other):
    calendar = Calendar(window=30_000, ttl=1000)
    unmarked = calendar.expiry(now, position, 0)
    assert calendar.expiry(now, position + other, 0) <= unmarked
    assert calendar.expiry(now + 30_000, other, 0) > unmarked
    assert calendar.expiry(0, other, lease_end=now + left + 1) > unmarked > now


def save_model(folder, norm):
    folder.mkdir()
    tensors = {"big": bytes(2**24), "norm": norm, "last": bytes(2**24)}
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, data in tensors.items():
        header[name] = {"data_offsets": [offset, offset := offset + len(data)]}
    text = json.dumps(header).encode()
    content = len(text).to_bytes(8, "little") + text + b"".join(tensors.values())
    (folder / "model.safetensors").write_bytes(content)
    return folder


def test_a_fingerprint_follows_content_not_place(tmp_path):
    base, copy = save_model(tmp_path / "a", b"1111"), save_model(tmp_path / "b", b"1111")
    (copy / "README.md").write_text("A copy.")
    assert fingerprint(base) == fingerprint(copy)
    assert fingerprint(base) != fingerprint(save_model(tmp_path / "c", b"1112"))


def test_a_folder_without_weights_needs_a_name(tmp_path):
    with pytest.raises(ConfigError, match="weights_id"):
        fingerprint(tmp_path)
