"""Real vLLM workers that differ from one another, on a three-node Cluster."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from tests.pool.talk import (
    BLOCK,
    CACHED,
    Conversation,
    ask,
    forget,
    gauge,
    new_prompt,
    post,
    wait_until_up,
    worker,
)
from tests.support.pool import pool_flags, valkey_cluster, wait_for
from tests.support.vllm import MODEL, Worker, running

pytestmark = pytest.mark.pool


def copy_model(folder):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), folder / name)
    return folder


def fine_tune(folder):
    """Halve the first layer's norm, which is 1 KiB of the weights and changes every block."""
    with (folder / "model.safetensors").open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = header["model.layers.0.input_layernorm.weight"]["data_offsets"]
        at = file.seek(start, 1)
        halved = np.frombuffer(file.read(end - start), np.uint16) - 0x80  # bfloat16's exponent.
        file.seek(at)
        file.write(halved.tobytes())
    return folder


def write_adapter(folder):
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    header, data = {}, b""
    for name, shape in {"lora_A": [8, 576], "lora_B": [192, 8]}.items():
        start, data = len(data), data + np.full(shape, 0.1, np.float32).tobytes()
        tensor = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
        header[f"base_model.model.model.layers.0.self_attn.v_proj.{name}.weight"] = tensor
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text + data
    )
    return folder


@pytest.fixture(scope="module")
def cluster():
    with valkey_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return copy_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def base_and_tuned(cluster, model, tmp_path_factory):
    tuned = fine_tune(copy_model(tmp_path_factory.mktemp("tuned")))
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"))
    lora = ["--enable-lora", f"--lora-modules=adapter={adapter}"]
    workers = [worker(cluster.url, model=model), worker(cluster.url, *lora, model=tuned)]
    with running(workers):
        yield workers


@pytest.fixture
def base(base_and_tuned):
    wait_until_up(*base_and_tuned)
    return base_and_tuned[0]


def assert_apart(cluster, base, other):
    """`other` ignores the blocks of `base`, and still loads its own."""
    assert gauge(other, "id") != gauge(base, "id")
    talk = Conversation(cluster, base)
    before = cluster.blocks()
    assert ask(other, talk.prompt)[1] == 0
    hit = ask(other, talk.prompt)
    assert hit[1] == CACHED
    wait_for(lambda: cluster.blocks() > before)
    forget(other)  # Also waits for its writes.
    assert ask(other, talk.prompt) == hit
    talk.assert_loads(cluster, base)
    return hit, talk.loaded


def test_losing_one_node(cluster, base):
    talk, epoch = Conversation(cluster, base), gauge(base, "epoch")
    node = max(cluster.nodes, key=lambda node: len(node.blocks() & talk.blocks))
    forget(base)
    node.kill()
    assert ask(base, talk.prompt) == talk.computed
    wait_for(lambda: not gauge(base, "up"))
    node.start()
    wait_for(lambda: gauge(base, "up") and gauge(base, "epoch") != epoch)
    assert ask(base, talk.prompt) == talk.loaded
    talk.assert_loads(cluster, base)


def test_other_weights_share_nothing(cluster, base, base_and_tuned):
    theirs, ours = assert_apart(cluster, base, base_and_tuned[1])
    assert theirs != ours


def test_requests_for_an_adapter_stay_out_of_the_pool(cluster, base, base_and_tuned):
    tuned, before = base_and_tuned[1], cluster.blocks()
    ask(tuned, new_prompt(), model="adapter")
    forget(tuned)
    assert cluster.blocks() == before
    assert gauge(tuned, "up")


def test_a_worker_whose_weights_change_leaves_the_pool(cluster, base, base_and_tuned):
    tuned = base_and_tuned[1]
    talk = Conversation(cluster, tuned)
    post(tuned, "/collective_rpc", {"method": "reload_weights"})
    forget(tuned)
    before = cluster.blocks()
    assert ask(tuned, talk.prompt)[1] == ask(tuned, new_prompt())[1] == 0
    forget(tuned)
    assert cluster.blocks() == before
    assert not gauge(tuned, "up")
    tuned.stop()
    base_and_tuned.remove(tuned)


def test_other_rope_settings_and_layouts_share_nothing(cluster, model, base):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000}}
    layers = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 15}
    others = [
        worker(cluster.url, f"--hf-overrides={json.dumps(overrides)}", model=model)
        for overrides in (rope, layers)
    ]
    flags = pool_flags(cluster.url, connector={"blocks_per_chunk": 2})
    chunked = Worker(*flags, block_size=BLOCK, model=model)
    with running([*others, chunked]):
        assert_apart(cluster, base, chunked)
        for other in others:
            theirs, ours = assert_apart(cluster, base, other)
            assert theirs != ours


def test_unsafe_settings_stop_the_worker_and_name_their_fixes(cluster, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    flags = pool_flags(cluster.url, connector={"self_describing_kv_events": False})
    flags = [flag.replace("recompute", "fail") for flag in flags]
    subject = Worker(*flags, "--prefix-caching-hash-algo=xxhash")
    fixes = '"kv_load_failure_policy": "recompute".*PYTHONHASHSEED.*"self_describing_kv_events"'
    with pytest.raises(RuntimeError, match=fixes), running([subject]):
        pass
