"""The store's servers: which one holds a key, and pipelines to them.

redis-py's Cluster client retries and rediscovers inside a call. Here a call fails at once, since
recomputing is always possible, and the monitor rediscovers in the background.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

from redis import ConnectionPool, Redis, RedisError, ResponseError
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

FAILURES = (RedisError, OSError)

Command = Sequence[bytes | str | int]


class Node:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.host: str = settings.get("path") or settings.get("host", "localhost")
        self.address = f"{self.host}:{settings.get('port', 6379)}"
        self._pool = ConnectionPool(**settings)
        self.client = Redis(connection_pool=self._pool)

    @contextmanager
    def connection(self) -> Iterator[Any]:
        connection: Any = self._pool.get_connection()
        try:
            yield connection
        except BaseException:
            connection.disconnect()  # Replies may still be on their way.
            raise
        finally:
            self._pool.release(connection)

    def close(self) -> None:
        self._pool.disconnect()


class Nodes:
    def __init__(self, url: str, timeout: float) -> None:
        self._settings: dict[str, Any] = parse_url(url) | {  # type: ignore[no-untyped-call]
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            "decode_responses": False,
            "max_connections": 256,
        }
        self._seed = Node(self._settings)
        self._known = {self._seed.address: self._seed}
        self._ranges = ([0], [self._seed])  # The first slot of each range, and its primary.
        self.address = f"{self._seed.address}/{self._settings.get('db', 0)}"

    def discover(self) -> dict[Node, int]:
        """Learn who holds what. Returns each primary with a hash tag that leads to it."""
        *others, last = dict.fromkeys([*self._ranges[1], self._seed])
        for node in others:
            try:
                return self._discover_from(node)
            except FAILURES:
                continue
        return self._discover_from(last)

    def owner(self, key: bytes) -> Node:
        starts, primaries = self._ranges
        return primaries[bisect_right(starts, key_slot(key)) - 1 if len(starts) > 1 else 0]

    def group(self, keys: Sequence[bytes]) -> dict[Node, list[int]]:
        """The positions in `keys` of each node's keys."""
        groups = defaultdict(list)
        for position, key in enumerate(keys):
            groups[self.owner(key)].append(position)
        return groups

    def pipeline(self, keys: Sequence[bytes], commands: Sequence[Command]) -> list[Any]:
        """Run each command on its key's node, all in one round trip."""
        results: list[Any] = [None] * len(commands)
        with ExitStack() as stack:
            sent = []
            for node, positions in self.group(keys).items():
                connection = stack.enter_context(node.connection())
                packed = connection.pack_commands([commands[at] for at in positions])
                connection.send_packed_command([b"".join(packed)])
                sent.append((connection, positions))
            for connection, positions in sent:
                for position in positions:
                    results[position] = read_reply(connection)
        return results

    def close(self) -> None:
        for node in self._known.values():
            node.close()

    def _discover_from(self, node: Node) -> dict[Node, int]:
        client: Any = node.client
        if not client.info("cluster").get("cluster_enabled"):
            self._ranges = ([0], [self._seed])
            return {self._seed: 0}
        slots = sorted(client.execute_command("CLUSTER", "SLOTS"))
        if sum(last - first + 1 for first, last, *_ in slots) < REDIS_CLUSTER_HASH_SLOTS:
            raise ConnectionError("some Cluster slots have no node")
        primaries = [
            self._node(host.decode() if host else node.host, port)
            for _, _, (host, port, *_), *_ in slots
        ]
        self._ranges = ([first for first, *_ in slots], primaries)
        return {
            primary: next(tag for tag in count() if self.owner(b"%d" % tag) is primary)
            for primary in dict.fromkeys(primaries)
        }

    def _node(self, host: str, port: int) -> Node:
        address = f"{host}:{port}"
        if address not in self._known:
            self._known[address] = Node(self._settings | {"host": host, "port": port})
        return self._known[address]


def read_reply(connection: Any) -> Any:
    """A refusal is returned, not raised: the connection is sound and other replies follow."""
    try:
        return connection.read_response()
    except ResponseError as refusal:
        return refusal
