"""Blocks in the store: find, keep, read and write. Every call blocks, and may raise `FAILURES`."""

import logging
from collections.abc import Sequence
from typing import Any

from redis import ResponseError

from warmroute_pool import wire
from warmroute_pool.blocks import CHECKSUM_BYTES, PART_BYTES, Layout, checksum
from warmroute_pool.counters import Counters
from warmroute_pool.nodes import Nodes, read_reply

log = logging.getLogger(f"vllm.{__name__}")  # vLLM shows only the loggers under its own.

# Returns 1 for a whole block, whose expiry it moves no earlier than ARGV[2]. What is left of a
# block that is partly evicted (0) or of the wrong size (-1) is deleted, to be written afresh.
_KEEP = f"""
local left, at = tonumber(ARGV[1]), tonumber(ARGV[2])
for i, key in ipairs(KEYS) do
  local size = {CHECKSUM_BYTES}
  if i > 1 then size = math.min(left, {PART_BYTES}); left = left - size end
  local found = redis.pcall('STRLEN', key)
  if found ~= size then
    redis.call('UNLINK', unpack(KEYS))
    return found == 0 and 0 or -1
  end
end
for _, key in ipairs(KEYS) do
  if redis.call('PEXPIRETIME', key) < at then redis.call('PEXPIREAT', key, ARGV[2]) end
end
return 1
""".encode()


class Store:
    def __init__(self, nodes: Nodes, layout: Layout, counters: Counters) -> None:
        self._nodes = nodes
        self._layout = layout
        self._counters = counters
        self._last_refusal = ""

    def find(self, names: Sequence[bytes]) -> list[bool]:
        commands = [(b"EXISTS", *self._layout.keys(name)) for name in names]
        replies = self._nodes.pipeline(names, commands)
        self._note_refusals(replies)
        return [reply == len(command) - 1 for reply, command in zip(replies, commands, strict=True)]

    def keep(self, names: Sequence[bytes], expiries: Sequence[int]) -> list[bool]:
        """Extend each block's life to its expiry, in Unix milliseconds. Tells which are whole."""
        commands = [self._keep(*block) for block in zip(names, expiries, strict=True)]
        replies = self._nodes.pipeline(names, commands)
        self._note_refusals(replies)
        self._counters.add("corrupt_blocks", replies.count(-1))
        return [reply == 1 for reply in replies]

    def read(
        self, names: Sequence[bytes], rows: Sequence[memoryview], deadline: float
    ) -> list[bool]:
        """Fill each row with its block. A row reported as False holds garbage."""
        # Sizes are checked first, because the reply is received into a layout fixed in advance.
        good = self.keep(names, [-1] * len(names))
        sums = [bytearray(CHECKSUM_BYTES) for _ in names]
        for node, positions in self._nodes.group(names).items():
            request: list[wire.Buffer] = []
            buffers: list[wire.Buffer] = []
            expected: list[wire.Buffer] = []
            framing: list[wire.Buffer] = []
            for at in filter(good.__getitem__, positions):
                request += wire.frame([b"MGET", *self._layout.keys(names[at])])
                reply = wire.frame([sums[at], *self._layout.parts(rows[at])])
                expected += reply[::2]
                reply[::2] = [bytearray(len(piece)) for piece in reply[::2]]
                framing += reply[::2]
                buffers += reply
            if not request:
                continue
            with node.connection() as connection:
                connection.send_packed_command([b"".join(request)])
                wire.receive(connection._sock, buffers, deadline)
                if framing != expected:
                    raise ConnectionError("a block changed while it was being read")
        corrupt = []
        for at, name in enumerate(names):
            if good[at] and checksum(name, rows[at]) != sums[at]:
                good[at] = False
                corrupt.append(name)
        if corrupt:
            self._counters.add("corrupt_blocks", len(corrupt))
            self._nodes.pipeline(corrupt, [(b"UNLINK", *self._layout.keys(n)) for n in corrupt])
        return good

    def write(
        self,
        names: Sequence[bytes],
        rows: Sequence[memoryview],
        expiries: Sequence[int],
        deadline: float,
    ) -> int:
        """Store the blocks that are absent. Returns how many the store accepted."""
        accepted = 0
        for node, positions in self._nodes.group(names).items():
            request: list[wire.Buffer] = []
            for at in positions:
                values = [checksum(names[at], rows[at]), *self._layout.parts(rows[at])]
                # NX: of two workers that computed one block, the second must neither mix its
                # parts with the first's nor reset an expiry that a mark has set.
                command: list[wire.Buffer] = [b"MSETNX"]
                for pair in zip(self._layout.keys(names[at]), values, strict=True):
                    command += pair  # type: ignore[arg-type]
                keep = b"".join(wire.frame(self._keep(names[at], expiries[at])))
                request += [b"MULTI\r\n", *wire.frame(command), keep, b"EXEC\r\n"]
            with node.connection() as connection:
                wire.send(connection._sock, request, deadline)
                for _ in positions:
                    *queued, outcome = [read_reply(connection) for _ in range(4)]
                    self._note_refusals(queued)
                    accepted += isinstance(outcome, list) and outcome[-1] == 1
        return accepted

    def _keep(self, name: bytes, expiry: int) -> list[bytes]:
        keys = self._layout.keys(name)
        size = self._layout.block_bytes
        return [b"EVAL", _KEEP, b"%d" % len(keys), *keys, b"%d" % size, b"%d" % expiry]

    def _note_refusals(self, replies: Sequence[Any]) -> None:
        refusals = [reply for reply in replies if isinstance(reply, ResponseError)]
        self._counters.add("errors", len(refusals))
        if refusals and (kind := type(refusals[0]).__name__) != self._last_refusal:
            self._last_refusal = kind
            log.warning("The KV pool's store refused a command: %s", refusals[0])
