"""Reads one SUB socket straight from the loop: a task and a future cost more than a batch."""

import asyncio
import time
from collections.abc import Callable

import zmq

from warmroute.index.follower import Batch

# How long a flood of batches may keep requests waiting.
_TURN_SECONDS = 0.002
# A busy engine publishes at every step, and waking for each costs more than applying it. So a
# socket that gets this many batches ahead of this rate is read only at ticks, which all such share.
_BUSY_BATCHES, _BUSY_RATE = 20, 30
_TICK_SECONDS = 0.02
_NOBLOCK = int(zmq.NOBLOCK)


class Inlet:
    """Workers that connect to the same address are told apart by topic."""

    def __init__(self, sub: "zmq.Socket[bytes]") -> None:
        self.topics: dict[Callable[[Batch], None], bytes] = {}
        self._sub = sub
        self._file = sub.fileno()
        self._loop = asyncio.get_running_loop()
        # The next read. While there is none, the loop watches the socket.
        self._next: asyncio.Handle | None = self._loop.call_soon(self._read)
        # Recent batches, less those that have leaked away at the busy rate.
        self._level = self._read_at = 0.0

    def close(self) -> None:
        if self._next:
            self._next.cancel()
        elif not self._sub.closed:
            self._loop.remove_reader(self._file)
        self._sub.close()

    def _read(self) -> None:
        sub, now, emptied = self._sub, time.monotonic(), False
        leaked = (now - self._read_at) * _BUSY_RATE
        level = max(min(self._level, 2 * _BUSY_BATCHES) - leaked, 0.0)
        try:
            while time.monotonic() < now + _TURN_SECONDS:
                frames = [frame := sub.recv(_NOBLOCK, False)]
                while frame.more:
                    frames.append(frame := sub.recv(_NOBLOCK, False))
                level += 1
                if len(frames) == 3 and len(frames[1]) == 8:
                    batch = Batch(int.from_bytes(frames[1].bytes), frame.bytes)
                    for deliver, topic in self.topics.items():
                        if topic == frames[0].bytes:
                            deliver(batch)
        except zmq.Again:
            emptied = True
        finally:
            self._level, self._read_at = level, now
            if not emptied:
                # ZMQ signals only a socket that was read to its end.
                self._read_in(0)
            elif level >= _BUSY_BATCHES:
                # The tick after the nearest, since a timer may fire a little early.
                self._read_in(_TICK_SECONDS * (1.5 - (now / _TICK_SECONDS + 0.5) % 1))
            elif self._next:
                self._next = None
                self._loop.add_reader(self._file, self._read)

    def _read_in(self, seconds: float) -> None:
        if not self._next:
            self._loop.remove_reader(self._file)
        self._next = self._loop.call_later(seconds, self._read)
