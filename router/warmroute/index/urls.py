"""A Redis client for a single server, a Sentinel group or a Cluster, from its URL."""

import asyncio
from typing import Any, cast
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

# A cluster that cannot be reached raises an error outside the usual family.
REDIS_ERRORS = (RedisError, RedisClusterException)

_TIMEOUT_SECONDS = 2.0
_SENTINEL_PORT = 26379


def cancelled() -> bool:
    """Whether the current task was told to end. A loop that calls Redis has to ask.

    The client sends with `asyncio.wait_for`, which before Python 3.12 can swallow a cancellation.
    """
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def client_for(url: str) -> Redis:
    """Connects to nothing yet. Raises ValueError for a URL that cannot work.

    `redis+cluster://HOST:PORT` and `redis+sentinel://HOST:PORT,HOST:PORT/SERVICE` extend
    redis-py's own schemes, and begin with `rediss` for TLS.
    """
    scheme, separator, rest = url.partition("://")
    scheme, _, kind = scheme.partition("+")
    url = scheme + separator + rest
    options: dict[str, Any] = {
        "socket_timeout": _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        "retry": Retry(NoBackoff(), 0),
    }
    try:
        if kind == "cluster":
            # It has every command that we use, since each of ours keeps to one slot.
            return cast(
                Redis, RedisCluster.from_url(url, **options | {"retry": Retry(NoBackoff(), 1)})
            )
        if kind == "sentinel":
            return _through_sentinels(url, options)
        if kind:
            raise ValueError(f"+{kind} is neither +cluster nor +sentinel")
        pool = BlockingConnectionPool.from_url(url, max_connections=8, **options)
        pool.make_connection()  # type: ignore[no-untyped-call]
        return Redis.from_pool(pool)
    except TypeError as error:
        raise ValueError(f"the URL has an option that Redis does not take: {error}") from None


def _through_sentinels(url: str, options: dict[str, Any]) -> Redis:
    parts = urlsplit(url)
    credentials, at, hosts = parts.netloc.rpartition("@")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not (service := parts.path.strip("/")):
        raise ValueError("a Sentinel URL ends in the service's name, as in /mymaster")
    given: dict[str, Any] = dict(parse_url(f"redis://{credentials}{at}host?{parts.query}"))
    del given["host"]
    password = given.pop("sentinel_password", None)
    tls = {name: value for name, value in given.items() if name.startswith("ssl_")}
    tls |= {"ssl": True} if parts.scheme == "rediss" else {}
    sentinel = Sentinel(
        [(address.hostname or "", address.port or _SENTINEL_PORT) for address in addresses],
        sentinel_kwargs=options | tls | {"password": password},
        **options | given | tls,
    )
    return cast(Redis, sentinel.master_for(service))
