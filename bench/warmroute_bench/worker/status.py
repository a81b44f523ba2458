"""What a worker says about itself: models, metrics, event sockets and tokenizer."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from warmroute.api import Body
from warmroute_bench.engine import Engine
from warmroute_bench.worker.config import WorkerConfig
from warmroute_bench.worker.publisher import HIGH_WATER_MARK, TOPIC, Endpoints

VLLM_VERSION = "0.36.0"
POOL_TIER = "ValkeyTier"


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
        "num_requests_waiting": engine.queued,
        "kv_cache_usage_perc": engine.cache.used / engine.cache.total,
        "prefix_cache_queries_total": totals.prompt_tokens if config.prefix_caching else 0,
        "prefix_cache_hits_total": totals.cached_tokens - totals.loaded_tokens,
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
    sources = {
        "local_compute": totals.prompt_tokens - totals.cached_tokens,
        "local_cache_hit": totals.cached_tokens - totals.loaded_tokens,
        "external_kv_transfer": totals.loaded_tokens,
    }
    samples = [
        ("process_start_time_seconds", "", started),
        *((f"vllm:{name}", f"{{{labels}}}", value) for name, value in series.items()),
        ("vllm:cache_config_info", f"{{{cache_labels}}}", 1),
        *(
            ("vllm:prompt_tokens_by_source_total", f'{{{labels},source="{source}"}}', tokens)
            for source, tokens in sources.items()
        ),
        *(
            (f"vllm:{name}", f"{{{labels},{more}}}", value)
            for name, more, value in _tier_samples(config, engine)
        ),
    ]
    families: dict[str, str] = {}
    for name, braces, value in samples:
        header = f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        families[name] = f"{families.get(name, header)}{name}{braces} {float(value)}\n"
    return "".join(families.values())


def _tier_samples(config: WorkerConfig, engine: Engine) -> Iterator[tuple[str, str, float]]:
    offload, pool = engine.offload, engine.offload.pool
    if not pool and not offload.host:
        return
    token_bytes = config.profile.kv_bytes_per_token
    # vLLM has no pool without a host tier, whose size is what gives the bytes per token.
    blocks = max(config.host_tokens // config.block_size, 1)
    sizes = {
        "cpu_blocks_per_chunk": 1,
        "cpu_kv_cache_size_bytes": blocks * config.block_size * token_bytes,
        "cpu_kv_cache_size_tokens": blocks * config.block_size,
        "cpu_num_chunks": blocks,
    }
    host = "".join(f'{name}="{value}",' for name, value in sizes.items())
    yield "kv_offload_config_info", f'{host}tier="0:primary"', 1
    if not pool:
        return
    tier = f'tier="1:{"fs" if config.pool_as_fs else POOL_TIER}"'
    yield "kv_offload_config_info", "".join(f'{name}="",' for name in sizes) + tier, 1
    yield "kv_offload_tiering_read_bytes_total", tier, offload.read_tokens * token_bytes
    yield "kv_offload_tiering_read_time_total", tier, offload.read_seconds
    if not config.pool_as_fs:
        yield "warmroute_pool_id", tier, pool.id
        yield "warmroute_pool_epoch", tier, pool.epoch
        yield "warmroute_pool_up", tier, pool.up
        yield "warmroute_pool_capacity_tokens", tier, pool.capacity_tokens
