"""A KV cache pool on Valkey or Redis, shared by vLLM workers.

Only `spec`, `tier`, `engine`, `identity` and `host_copy` import vLLM.
"""

from contextlib import suppress
from importlib import metadata

SUPPORTED_VLLM = "0.36"

# Checked before any module imports vLLM's tier interface, which changes between releases.
with suppress(metadata.PackageNotFoundError):
    if not (_installed := metadata.version("vllm")).startswith(f"{SUPPORTED_VLLM}."):
        raise RuntimeError(
            f"warmroute-pool supports vLLM {SUPPORTED_VLLM}.x, and this is {_installed}. "
            f"Install 'vllm=={SUPPORTED_VLLM}.*', or remove the pool from --kv-transfer-config."
        )
