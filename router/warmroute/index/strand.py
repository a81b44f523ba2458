"""A run of blocks in which each follows the one before, and what each cache holds of it."""

import re
import sys
from array import array
from collections.abc import Sequence

import msgspec

ABSENT, ASSUMED, CONFIRMED = range(3)
HASH_BYTES = 8

_STATE_BYTES = [bytes([state]) for state in (ABSENT, ASSUMED, CONFIRMED)]
_RUNS = [re.compile(state + b"+") for state in _STATE_BYTES]


# These two never form a cycle. Leaving them to reference counts also keeps the garbage collector
# out of the large dicts that point to them, which it would stall every stream to walk.
class Holding(msgspec.Struct, gc=False, eq=False):
    """One cache's share of a strand. It ends with the last block that the cache holds."""

    # One byte for each block.
    states: bytearray
    # The engine's hashes, packed. Only those of confirmed blocks mean anything.
    hashes: bytearray
    # How many leading blocks are held.
    lead: int = 0
    # The engine's hash of the block before the strand, if it is known.
    parent: int | None = None

    def runs(self, state: int, start: int = 0, stop: int = sys.maxsize) -> list[tuple[int, int]]:
        """The ranges of blocks in this state."""
        if (start := self.states.find(state, start, stop)) < 0:
            return []
        end = self.states.rfind(state, start, stop) + 1
        if self.states.count(state, start, end) == end - start:
            return [(start, end)]
        return [run.span() for run in _RUNS[state].finditer(self.states, start, end)]

    def hash_at(self, at: int) -> int:
        return array("Q", self.hashes[at * HASH_BYTES : (at + 1) * HASH_BYTES])[0]

    def hashes_in(self, start: int, stop: int) -> "array[int]":
        return array("Q", self.hashes[start * HASH_BYTES : stop * HASH_BYTES])

    def parent_of(self, at: int) -> int | None:
        if not at:
            return self.parent
        return self.hash_at(at - 1) if self.states[at - 1] == CONFIRMED else None

    def find(self, packed: bytes, stop: int | None = None) -> int:
        """Where these hashes are confirmed, one after another and before `stop`, or -1."""
        blocks = len(packed) // HASH_BYTES
        end = len(self.hashes) if stop is None else stop * HASH_BYTES
        # Nearly all that happens to a strand happens at its end.
        while (found := self.hashes.rfind(packed, 0, end)) >= 0:
            at, askew = divmod(found, HASH_BYTES)
            if not askew and self.states.count(CONFIRMED, at, at + blocks) == blocks:
                return at
            end = found + len(packed) - 1
        return -1

    def ranges(self, hashes: Sequence[int]) -> list[tuple[int, int]]:
        """Where these hashes are, all of which it has, in their order."""
        packed = array("Q", hashes).tobytes()
        if (at := self.find(packed)) >= 0:
            return [(at, at + len(hashes))]
        ranges: list[tuple[int, int]] = []
        for offset in range(0, len(packed), HASH_BYTES):
            one = packed[offset : offset + HASH_BYTES]
            # Each is probably next to the one before.
            if (at := self.find(one, at + 2)) < 0:
                at = self.find(one)
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == at else at, at + 1))
        return ranges


class Strand(msgspec.Struct, gc=False, eq=False):
    keys: "array[int]"
    # By the cache's slot.
    holdings: dict[int, Holding]
    # For each lead but 0, the slots that have it, as a bit mask. Caches that share a prefix
    # share an entry, so a lookup does not visit them one by one.
    leads: dict[int, int]

    def common(self, start: int, keys: Sequence[int], at: int) -> int:
        """For how many blocks from `start` it goes as `keys` do from `at`, given that one does."""
        own = self.keys
        high = min(len(own) - start, len(keys) - at)
        if own[start + high - 1] == keys[at + high - 1]:
            return high
        # Keys are chained, so two prompts agree up to some block and never again.
        low = 1
        while high - low > 1:
            middle = (low + high) // 2
            if own[start + middle - 1] == keys[at + middle - 1]:
                low = middle
            else:
                high = middle
        return low

    def set(self, slot: int, start: int, stop: int, state: int) -> Holding:
        """A holding that this leaves empty is dropped."""
        holding = self.holdings.get(slot)
        if holding is None:
            holding = self.holdings[slot] = Holding(bytearray(), bytearray())
        states = holding.states
        if state == ABSENT and stop >= len(states):
            del states[start:]
            if states.endswith(b"\0"):
                del states[len(states.rstrip(b"\0")) :]
            del holding.hashes[len(states) * HASH_BYTES :]
            if not states:
                del self.holdings[slot]
        else:
            if start > len(states):
                states += bytes(start - len(states))
            states[start:stop] = _STATE_BYTES[state] * (stop - start)
        if state == ABSENT:
            lead = min(start, holding.lead)
        elif (lead := states.find(ABSENT, holding.lead)) < 0:
            lead = len(states)
        if lead != holding.lead:
            bit, leads = 1 << slot, self.leads
            if holding.lead and (others := leads.pop(holding.lead) ^ bit):
                leads[holding.lead] = others
            if lead:
                leads[lead] = leads.get(lead, 0) | bit
            holding.lead = lead
        return holding

    def split(self, at: int) -> "Strand":
        """Gives up the blocks from `at` on."""
        tail = Strand(self.keys[at:], {}, {})
        del self.keys[at:]
        for slot, holding in [pair for pair in self.holdings.items() if len(pair[1].states) > at]:
            states = holding.states[at:]
            lead = (states + b"\0").find(ABSENT)
            hashes = holding.hashes[at * HASH_BYTES :]
            tail.holdings[slot] = Holding(states, hashes, lead, holding.parent_of(at))
            if lead:
                tail.leads[lead] = tail.leads.get(lead, 0) | 1 << slot
            self.set(slot, at, len(holding.states), ABSENT)
        return tail
