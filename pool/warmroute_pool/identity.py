"""The namespace: a digest of everything that decides the bytes behind a block hash."""

import hashlib
import json
import os
import platform
from dataclasses import asdict, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform

from warmroute_pool.blocks import FORMAT_VERSION
from warmroute_pool.options import ConfigError
from warmroute_pool.weights import fingerprint

_MODEL = (
    "dtype quantization quantization_config model_impl model_class_overrides code_revision "
    "disable_sliding_window runner_type convert_type"
)
_CACHE = (
    "block_size cache_dtype kv_cache_dtype_skip_layers sliding_window sliding_window_cache_dtype "
    "mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype mamba_page_size_padded "
    "skip_page_size_padded use_replayssm replayssm_buffer_len use_kda_recoverssm "
    "kv_sharing_fast_prefill swa_bounded_replay prefix_caching_hash_algo"
)
_MEDIA = "mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method"
_OFFLOAD = (
    "groups cache worker_kv_bytes_per_block replicated_layout canonical_layout kv_cache_layout "
    "canonical_kv_replicas"
)
_PARALLEL = "world_size tp_size pp_size pcp_size dcp_size"


def describe(engine: Any, offload: Any, block_bytes: int, weights_id: str) -> dict[str, Any]:
    config = engine.vllm_config
    model, draft = config.model_config, config.speculative_config
    facts = {
        "versions": [FORMAT_VERSION, vllm.__version__],
        "weights": _weights(model, weights_id),
        "random_weights": config.load_config.load_format == "dummy" and [model.seed],
        "architecture": _architecture(model),
        "model": _pick(model, _MODEL),
        "media": model.multimodal_config and _pick(model.multimodal_config, _MEDIA),
        "cache": _pick(config.cache_config, _CACHE),
        "hash_seed": os.environ.get("PYTHONHASHSEED"),
        "attention": config.attention_config,
        "layout": [block_bytes, offload.model.dtype, _pick(offload, _OFFLOAD)],
        "parallelism": [
            _pick(offload.parallel, _PARALLEL),
            config.parallel_config.cp_kv_cache_interleave_size,
            os.environ.get("VLLM_PP_LAYER_PARTITION"),
        ],
        # The backend is chosen where the model runs, which may be another process.
        "devices": engine.model_executor.collective_rpc(_device),
    }
    if draft:  # A draft model's layers are cached in the same blocks.
        drafter = draft.draft_model_config
        facts["draft"] = [draft.method, drafter and _weights(drafter, weights_id)]
    return facts


def digest(facts: object) -> str:
    text = json.dumps(facts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _weights(model: Any, weights_id: str) -> list[str]:
    source = model.model_weights or model.model
    commit = getattr(model.revision, "resolved", None)
    try:
        if Path(source).exists():
            return [fingerprint(Path(source)), weights_id]
        if commit:
            return [source, commit, weights_id]
        raise ConfigError(
            f"The pool cannot tell which revision of {model.model} is loaded. Set its "
            '"weights_id" option to a name that changes whenever the weights do.'
        )
    except ConfigError:
        if weights_id:
            return [source, weights_id]
        raise


def _architecture(model: Any) -> list[object]:
    """The model's configuration with the overrides applied, and without its location."""

    def clean(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ignored = ("_name_or_path", "transformers_version")
        return {str(key): clean(item) for key, item in value.items() if key not in ignored}

    settings = clean(model.hf_config.to_dict())
    # LongRoPE alone picks its frequencies by the longest context that the server accepts.
    return [settings, "long_factor" in str(settings) and model.max_model_len]


def _device(worker: Any) -> list[str]:
    if current_platform.is_cpu():
        features = [
            platform.machine(),
            torch.backends.cpu.get_cpu_capability(),
            torch.cpu._is_amx_tile_supported(),
        ]
    else:
        features = [current_platform.get_device_capability()]
    backends = {
        backend.full_cls_name() for backend in get_current_attn_backends(worker.vllm_config)
    }
    return [current_platform.device_name, *map(str, features), *sorted(map(str, backends))]


def _pick(source: object, names: str) -> dict[str, object]:
    return {name: getattr(source, name) for name in names.split()}


def _plain(value: Any) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value.name if isinstance(value, Enum) else repr(value)
