"""The offloading spec that workers name, so that each of their processes imports this module."""

from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

DeviceRuntimeFactory.register(PlatformEnum.CPU, "warmroute_pool.host_copy", "HostRuntime")


class PoolSpec(TieringOffloadingSpec):
    """vLLM's tiered offloading, on the CPU backend too."""
