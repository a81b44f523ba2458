"""How a simulated worker is set up, and what can be made to go wrong with it."""

from dataclasses import dataclass
from typing import Literal

from warmroute_bench.profiles import PROFILES, Profile

FAULT_POLL_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    model: str = "sim"
    aliases: tuple[str, ...] = ()  # More names for the model, sharing its cache.
    adapters: tuple[str, ...] = ()  # LoRA names, each with cache entries of its own.
    profile: Profile = PROFILES["8b-h200"]
    block_size: int = 64
    capacity_tokens: int | None = None  # None takes the profile's. One block is never usable.
    host_tokens: int = 0  # The host tier's size; 0 is none.
    pool_as_fs: bool = False  # Present the pool as vLLM's own `fs` tier.
    max_model_len: int = 131_072  # Lowered to what the cache can hold.
    token_budget: int = 8192
    max_running: int = 1024
    speed: float = 1.0  # Divides every duration; inf is instant.
    events: Literal["bind", "connect", "off"] = "bind"
    replay_batches: int = 10_000  # 0 leaves out the replay socket.
    byte_hashes: bool = False
    hybrid: bool = False  # Announce a sliding-window cache group beside the full-attention one.
    render: bool = True  # --enable-scale-out
    usage_details: bool = True  # --enable-prompt-tokens-details
    prefix_caching: bool = True
    store_responses: bool = False  # VLLM_ENABLE_RESPONSES_API_STORE
    api_key: str | None = None
    host: str = "127.0.0.1"
    port: int = 0
    event_ports: tuple[int, int] | None = None  # Bind live and replay on `host`, not ipc://.


@dataclass(slots=True)
class Faults:
    """Change these at any time. They last across a restart."""

    event_delay: float = 0.0  # Seconds before a batch is published, whatever the speed.
    drop_events: int = 0  # This many of the next batches reach only the replay buffer.
    freeze: bool = False  # The engine stops stepping; probes still answer.
    hang: bool = False  # Requests are accepted and get no answer until this is cleared.
    status: int | None = None  # Generation requests get this status.
    reset_mid_body: bool = False  # Generation requests lose their connection after some bytes.
