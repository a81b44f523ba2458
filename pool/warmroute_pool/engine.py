"""What the pool needs from vLLM's engine beyond the tier interface.

A tier is told nothing of weights, adapters or the failure policy, and is never called while the
engine is idle. This module reaches past that interface, which is why vLLM's version is pinned.
"""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore

from warmroute_pool.options import ConfigError

_WEIGHT_CHANGES = {"reload_weights", "reset_weights"}


class Engine:
    def __init__(self) -> None:
        """Find the engine whose constructor is building this tier."""
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), EngineCore):
            frame = frame.f_back
        if frame is None:
            raise ConfigError("The pool runs only inside vLLM's engine: start it with vllm serve.")
        self.core: Any = frame.f_locals["self"]
        self._arriving: Any = None
        add_request = self.core.add_request

        # The tier hears of a request before the scheduler lists it.
        @wraps(add_request)
        def watched(request: Any, *args: Any, **kwargs: Any) -> Any:
            self._arriving = request
            try:
                return add_request(request, *args, **kwargs)
            finally:
                self._arriving = None

        self.core.add_request = watched

    def check_settings(self, events: Any) -> None:
        config = self.core.vllm_config
        algorithm = config.cache_config.prefix_caching_hash_algo
        problems = []
        if config.kv_transfer_config.kv_load_failure_policy != "recompute":
            problems.append(
                'A failed load would fail its request: set "kv_load_failure_policy": "recompute" '
                "in --kv-transfer-config."
            )
        if algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
            problems.append(
                f"With {algorithm} each process seeds its block hashes at random, so workers would "
                "share nothing: use --prefix-caching-hash-algo sha256, or give all workers the "
                "same PYTHONHASHSEED."
            )
        if config.weight_transfer_config is not None:
            problems.append(
                "Weights that change at run time would not match the pool's blocks: remove "
                "--weight-transfer-config or the pool."
            )
        if events.enable_kv_cache_events and not events.self_describing_kv_events:
            problems.append(
                'A router could not read the pool\'s events: set "self_describing_kv_events": true '
                'in "kv_connector_extra_config".'
            )
        if problems:
            raise ConfigError(" ".join(["The KV pool cannot start.", *problems]))

    def before_weights_change(self, callback: Callable[[], None]) -> None:
        call = self.core.collective_rpc

        @wraps(call)  # The engine decodes a call's arguments by its signature.
        def watched(method: Any, *args: Any, **kwargs: Any) -> Any:
            if method in _WEIGHT_CHANGES:
                callback()
            return call(method, *args, **kwargs)

        self.core.collective_rpc = watched

    def uses_adapter(self, request_id: str) -> bool:
        request = self._arriving
        if request is None or request.request_id != request_id:  # A peer's, through another tier.
            return self.core.vllm_config.lora_config is not None
        return request.lora_request is not None

    def wake(self) -> None:
        """Make an idle engine take one empty step, which publishes the metrics. Any thread may."""
        core = self.core
        if not hasattr(core, "step_fn") or not hasattr(core, "input_queue"):
            return  # It is still starting, or runs inside its caller and has no loop.
        scheduler = getattr(core.scheduler.connector, "connector_scheduler", None)
        if scheduler is not None and not core.is_scheduler_paused():
            scheduler._manager_results.pending = True
            core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))
