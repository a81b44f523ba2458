"""What a worker says about itself: models, metrics, event sockets and tokenizer."""

import hashlib
from pathlib import Path

import msgspec

from warmroute.api import Body
from warmroute_bench.engine import Engine
from warmroute_bench.worker.config import WorkerConfig
from warmroute_bench.worker.publisher import HIGH_WATER_MARK, TOPIC, Endpoints

VLLM_VERSION = "0.36.0"


def models(config: WorkerConfig, tokenizer: Path, max_model_len: int, started: float) -> Body:
    card = {"object": "model", "created": int(started), "owned_by": "vllm"}
    base = {**card, "root": str(tokenizer), "parent": None, "max_model_len": max_model_len}
    adapter = {**card, "parent": config.model, "max_model_len": None}
    return {
        "object": "list",
        "data": [
            *({"id": name, **base} for name in (config.model, *config.aliases)),
            *({"id": name, **adapter, "root": f"adapters/{name}"} for name in config.adapters),
        ],
    }


def event_sources(config: WorkerConfig, endpoints: Endpoints | None) -> Body:
    if endpoints is None:
        return {}
    return {
        "0": {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": endpoints.live,
            "replay_endpoint": endpoints.replay,
            "buffer_steps": config.replay_batches,
            "hwm": HIGH_WATER_MARK,
            "max_queue_size": HIGH_WATER_MARK,
            "topic": TOPIC.decode(),
        }
    }


def render_fingerprint(tokenizer: Path) -> Body:
    files = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
        for path in (
            tokenizer / "tokenizer.json",
            tokenizer / "tokenizer_config.json",
            tokenizer / "chat_template.jinja",
        )
    }
    digest = hashlib.sha256(msgspec.json.encode(files)).hexdigest()
    return {
        "render_fingerprint": f"rf1:{digest}:simulated/{VLLM_VERSION};renderer=hf",
        "presence": "local",
        "manifest": {"schema": 1, "files": files},
    }


def metrics(config: WorkerConfig, engine: Engine, started: float) -> str:
    totals = engine.totals
    labels = f'engine="0",model_name={msgspec.json.encode(config.model).decode()}'
    series = {
        "num_requests_running": len(engine.running),
        "num_requests_waiting": len(engine.waiting),
        "kv_cache_usage_perc": engine.cache.used / engine.cache.total,
        "prefix_cache_queries_total": totals.prompt_tokens if config.prefix_caching else 0,
        "prefix_cache_hits_total": totals.cached_tokens,
        "num_preemptions_total": totals.preemptions,
        "prompt_tokens_total": totals.prompt_tokens,
        "prompt_tokens_cached_total": totals.cached_tokens,
        "generation_tokens_total": totals.generated_tokens,
    }
    cache_config = {
        "block_size": engine.block_size,
        "enable_prefix_caching": config.prefix_caching,
        "engine": 0,
        "kv_cache_size_tokens": engine.num_blocks * engine.block_size,
        "num_gpu_blocks": engine.num_blocks,
        "prefix_caching_hash_algo": "sha256",
        "sliding_window": None,
    }
    cache_labels = ",".join(f'{name}="{value}"' for name, value in cache_config.items())
    samples = [
        ("process_start_time_seconds", "", started),
        *((f"vllm:{name}", f"{{{labels}}}", value) for name, value in series.items()),
        ("vllm:cache_config_info", f"{{{cache_labels}}}", 1),
    ]
    return "".join(
        f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        f"{name}{braces} {float(value)}\n"
        for name, braces, value in samples
    )
