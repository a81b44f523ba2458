"""The simulated fleet."""

from dataclasses import dataclass

from warmroute_bench.engine import Engine, SimPool
from warmroute_bench.profiles import PROFILES, Profile


@dataclass(frozen=True, slots=True)
class Setup:
    profile: Profile = PROFILES["8b-h200"]
    workers: int = 8
    block_size: int = 256  # A multiple of the workloads' 64. A run's cost grows with its blocks.
    host_tokens: int = 0
    pool_bandwidth: float = 0.0  # GB/s for each worker; 0 is no pool.
    pool_total_bandwidth: float | None = None  # GB/s for all; None lets all run at full speed.
    pool_size: float = 4.0  # Times the fleet's KV capacity.
    event_delay: float = 0.05
    max_hold: float = 60.0

    @property
    def pool_tokens(self) -> int:
        if not self.pool_bandwidth:
            return 0
        return int(self.pool_size * self.workers * self.profile.capacity_tokens)

    @property
    def max_request_tokens(self) -> int:
        return Engine(self.profile, block_size=self.block_size).max_request_tokens

    def new_pool(self) -> SimPool | None:
        if not self.pool_tokens:
            return None
        total = self.pool_total_bandwidth or float("inf")
        return SimPool(self.pool_tokens, self.pool_bandwidth * 1e9, total * 1e9, self.block_size)
