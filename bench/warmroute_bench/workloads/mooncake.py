"""Mooncake traces: one request on each line, with its time and global ids for its blocks."""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute_bench.workloads.files import File, decode
from warmroute_bench.workloads.model import (
    Conversation,
    Half,
    TraceError,
    Turn,
    first_id,
    in_half,
    split_blocks,
)

_BLOCK_TOKENS = 512


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0)]
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int]

    def __post_init__(self) -> None:
        if not abs(len(self.hash_ids) * _BLOCK_TOKENS - self.input_length) < _BLOCK_TOKENS:
            raise ValueError(f"hash_ids needs one id for every {_BLOCK_TOKENS} tokens of input")


class Mooncake:
    """Each request arrives by itself. Those that continue one another share an id."""

    def __init__(self, files: list[File], half: Half) -> None:
        lines = sorted(_lines(files), key=lambda line: line.timestamp)
        self._requests = [
            (line, owner)
            for line, owner in zip(lines, _link(lines), strict=True)
            if in_half(half, xxh3_64_intdigest(owner.to_bytes(8)))
        ]
        if not self._requests:
            where = "" if half == "all" else f" in the {half} half"
            raise TraceError(f"{files[0].name}: there is no request{where}")
        self._last = {owner: at for at, (_, owner) in enumerate(self._requests)}
        start = lines[0].timestamp
        self.arrivals = [(line.timestamp - start) / 1000 for line, _ in self._requests]

    def draw(self, number: int, seed: int) -> Conversation:
        lap, position = divmod(number, len(self._requests))
        line, owner = self._requests[position]
        blocks = split_blocks(line.hash_ids, _BLOCK_TOKENS, line.input_length) + first_id(lap)
        turn = Turn(blocks, line.input_length, max(line.output_length, 1))
        final = self._last[owner] == position
        return Conversation(f"{lap}.{owner}", (turn,), final=final)


def _lines(files: list[File]) -> Iterator[_Line]:
    for file in files:
        for number, text in enumerate(file.content().splitlines(), 1):
            if text.strip():
                yield decode(text, _Line, file.name, number.__int__)


def _link(lines: list[_Line]) -> list[int]:
    """Renumber the blocks, and return the number of each request's conversation.

    A request continues the one that first brought the last of its own full blocks.
    """
    numbers: dict[tuple[int, int], int] = {}
    owner_of_tail: dict[int, int] = {}
    owners = []
    for position, line in enumerate(lines):
        known, parent, ids = len(numbers), -1, line.hash_ids
        for at, block in enumerate(ids):
            ids[at] = parent = numbers.setdefault((parent, block), len(numbers))
        owner = next((owner_of_tail[i] for i in reversed(ids) if i in owner_of_tail), position)
        full = line.input_length // _BLOCK_TOKENS
        if full > 1 and ids[full - 1] >= known:  # A first block may be everybody's.
            owner_of_tail[ids[full - 1]] = owner
        owners.append(owner)
    return owners
