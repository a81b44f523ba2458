"""How long each block stays, which is also the order in which a full store evicts.

Under `volatile-ttl` the store evicts the keys that expire soonest. So:

- Time is cut into windows, and a use counts as made at its window's end. Using a block again in
  the same window changes nothing and needs no call.
- Within a window, a block expires a little sooner the deeper it lies in its prompt. A prefix then
  loses its tail first, and what is left of it can still be loaded.
- A marked block has a lease, and its ordinary life starts only when the lease ends. Until then it
  expires later than every unmarked block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from warmroute_pool.nodes import Nodes

FIELD = "warmroute_retain"
MAX_SECONDS = 7 * 86400

_TOKENS_PER_MILLISECOND = 32
_Marks = Annotated[
    list[tuple[Annotated[int, Meta(ge=0)], Annotated[float, Meta(ge=0)]]], Meta(max_length=64)
]


class Mark(NamedTuple):
    tokens: int
    milliseconds: int


def read_marks(field: object) -> list[Mark] | None:
    """The marks in a request's `warmroute_retain`, or None if it is malformed."""
    try:
        marks = msgspec.convert(field, _Marks)
    except (msgspec.ValidationError, OverflowError):
        return None
    return [Mark(tokens, round(min(seconds, MAX_SECONDS) * 1000)) for tokens, seconds in marks]


def retention_at(marks: Sequence[Mark], position: int) -> int:
    """The milliseconds asked for the block that ends at token `position`."""
    return max((mark.milliseconds for mark in marks if position <= mark.tokens), default=0)


@dataclass(frozen=True, slots=True)
class Calendar:
    """All values are milliseconds, and moments are on the store's clock."""

    window: int
    ttl: int

    def window_end(self, now: int) -> int:
        return (now // self.window + 1) * self.window

    def expiry(self, now: int, position: int, lease_end: int) -> int:
        # Two windows clear an unmarked head that is used in the lease's last moment.
        start = lease_end + 2 * self.window if lease_end else self.window_end(now)
        return start + self.ttl + max(self.window - position // _TOKENS_PER_MILLISECOND, 1)


# The ledger has no expiry, so a volatile policy never evicts it. All namespaces share it.
_LEDGER = [b"warmroute:{leases}:ends", b"warmroute:{leases}:terms"]
_RENEW = """
local ends, terms = KEYS[1], KEYS[2]
local now, start = ARGV[1], tonumber(ARGV[2])
local quota, size = tonumber(ARGV[3]), tonumber(ARGV[4])
local before = tonumber(redis.call('HGET', terms, 'bytes') or 0)
local held, refused, result = before, 0, {}

local function terms_of(name)
  local length, bytes = string.match(redis.call('HGET', terms, name) or '', '(%d+) (%d+)')
  return tonumber(length), tonumber(bytes)
end
local function release(name)
  local _, bytes = terms_of(name)
  held = held - (bytes or 0)
  redis.call('ZREM', ends, name)
  redis.call('HDEL', terms, name)
end

for _, name in ipairs(redis.call('ZRANGEBYSCORE', ends, 0, now, 'LIMIT', 0, 2000)) do
  release(name)
end
for i = 5, #ARGV, 2 do
  local name, asked, ending = ARGV[i], tonumber(ARGV[i + 1]), 0
  local length = terms_of(name)
  if length and tonumber(redis.call('ZSCORE', ends, name) or 0) <= tonumber(now) then
    release(name)
    length = nil
  end
  if not length and asked > 0 then
    if held + size <= quota then held, length = held + size, 0 else refused = refused + 1 end
  end
  if length then
    if asked > length then
      length = asked
      redis.call('HSET', terms, name, string.format('%d %d', length, size))
    end
    ending = start + length
    redis.call('ZADD', ends, 'GT', string.format('%d', ending), name)
  end
  result[#result + 1] = ending
end
if held ~= before then redis.call('HSET', terms, 'bytes', string.format('%d', held)) end
return {held, refused, result}
"""


class Renewal(NamedTuple):
    retained_bytes: int
    refused: int
    lease_ends: list[int]  # Zero for a block without a lease.


class Ledger:
    """The leases of all workers, kept in the store so that they share one quota."""

    def __init__(self, nodes: Nodes, calendar: Calendar, block_bytes: int) -> None:
        self._nodes = nodes
        self._calendar = calendar
        self._block_bytes = block_bytes

    def renew(self, now: int, quota: int, asked: Sequence[tuple[bytes, int]] = ()) -> Renewal:
        """Restart the leases that these blocks have, and grant or lengthen the ones asked for."""
        client: Any = self._nodes.owner(_LEDGER[0]).client
        terms = [now, self._calendar.window_end(now), quota, self._block_bytes]
        blocks = [item for pair in asked for item in pair]
        return Renewal(*client.eval(_RENEW, len(_LEDGER), *_LEDGER, *terms, *blocks))
