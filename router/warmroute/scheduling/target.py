"""A worker as the scheduler sees it."""

from dataclasses import dataclass
from typing import NamedTuple

from warmroute.index.cache import WorkerCache
from warmroute.index.pool import PoolHints
from warmroute.scheduling.load import Load
from warmroute.scheduling.rates import Rates


class Tiers(NamedTuple):
    """What lies below a worker's GPU cache. Workers with equal `pool_id` share entries."""

    host_tokens: int = 0
    pool_id: int | None = None
    pool_tokens: int = 0
    # Changes when the pool loses its contents.
    pool_epoch: float = 0


@dataclass(slots=True, eq=False)
class Target:
    name: str
    cache: WorkerCache
    host: WorkerCache
    rates: Rates
    load: Load
    pool: PoolHints | None = None
