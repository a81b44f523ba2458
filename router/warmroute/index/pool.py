"""What a shared pool probably holds.

Nobody reports a store's own evictions, so this is a model: an LRU of the prompts that the pool's
workers have computed. A key stands for the whole prefix up to it and pools drop tails first, so
it is enough to remember every sixteenth key and each prompt's last.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import NamedTuple

_STRIDE = 16
_KEEP_SECONDS = 3600.0


class Sketch(NamedTuple):
    """What the model keeps of a prompt's keys."""

    blocks: int
    strides: list[int]
    tail: list[int]


def sketch(keys: Sequence[int]) -> Sketch:
    return Sketch(len(keys), list(keys[_STRIDE - 1 :: _STRIDE]), list(keys[-2:]))


class PoolHints:
    def __init__(self) -> None:
        self.capacity_tokens = 0
        self._epochs: deque[float] = deque(maxlen=8)
        self.tokens = 0
        # Oldest first: when each was last used, and the tokens since the key before it.
        self._hints: OrderedDict[int, tuple[float, int]] = OrderedDict()

    def describe(self, capacity_tokens: int, epoch: float) -> None:
        """Workers notice a new epoch one by one, so only its first mention empties the pool."""
        self.capacity_tokens = capacity_tokens
        if epoch not in self._epochs:
            self._epochs.append(epoch)
            self._hints.clear()
            self.tokens = 0

    def depth(self, keys: Sequence[int], now: float) -> int:
        """How many leading blocks the pool holds."""
        self._drop(now)
        hints = self._hints
        # A prefix's tail is dropped before its head, so those that are left lead.
        strides = range(_STRIDE - 1, len(keys), _STRIDE)
        depth = _STRIDE * bisect_left(strides, True, key=lambda at: keys[at] not in hints)
        for end in range(min(depth + _STRIDE - 1, len(keys)), depth, -1):
            if keys[end - 1] in hints:
                return end
        return depth

    def record(self, sketch: Sketch, block_size: int, now: float) -> None:
        hints = self._hints
        if spare := sketch.blocks % _STRIDE:
            # Counted as nothing: the next turn's strides will count the same blocks.
            self._put(sketch.tail[-1], (now, 0 if sketch.strides else spare * block_size))
            # A turn's last block often ends in the generation prompt, which the next rewrites.
            if spare > 1:
                self._put(sketch.tail[-2], (now, 0))
        hint = now, _STRIDE * block_size
        for key in reversed(sketch.strides):
            if key in hints:
                hints.move_to_end(key)
            else:
                self.tokens += hint[1]
            hints[key] = hint
        self._drop(now)

    def _put(self, key: int, hint: tuple[float, int]) -> None:
        self.tokens += hint[1] - self._hints.pop(key, (0, 0))[1]
        self._hints[key] = hint

    def _drop(self, now: float) -> None:
        while self._hints:
            used, tokens = next(iter(self._hints.values()))
            if self.tokens <= self.capacity_tokens and now - used < _KEEP_SECONDS:
                return
            self._hints.popitem(last=False)
            self.tokens -= tokens
