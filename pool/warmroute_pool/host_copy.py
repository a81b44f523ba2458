"""Offloading for vLLM's CPU backend, which has none: its "device" memory is copied by memmove."""

import ctypes
import time
from typing import Any

import numpy as np
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


class HostRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **unused: Any) -> CopyEngine:
        engine = _ImmediateEngine()
        engine.device_to_cpu = device_to_cpu
        return engine


class _ImmediateEngine(CopyEngine):
    def new_stream(self) -> CopyStream:
        return _ImmediateStream()

    def new_batch(self, num_ops: int) -> CopyBatch:
        sources, targets = np.zeros((2, num_ops), dtype=np.uint64)
        return CopyBatch(src_ptrs=sources, dst_ptrs=targets, sizes=np.zeros(num_ops, np.int64))


class _ImmediateStream(CopyStream):
    """Copies inside `submit`, on the thread that computes, so nothing ever has to wait."""

    _seconds: float | None = None

    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        started = time.monotonic()
        for op in range(num_ops):
            ctypes.memmove(int(batch.dst_ptrs[op]), int(batch.src_ptrs[op]), int(batch.sizes[op]))
        self._seconds = time.monotonic() - started

    def elapsed_seconds(self) -> float | None:
        return self._seconds

    def done(self) -> bool:
        return True

    def wait_for_compute(self) -> None: ...

    def make_compute_wait(self) -> None: ...

    def wait_for(self, previous: CopyStream) -> None: ...

    def synchronize(self) -> None: ...

    def abort(self) -> None: ...
