"""Requests, tokenized before the clock starts, so that workers need only look them up."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import msgspec

from warmroute.prompt.encoder import Encoder
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.keys import TOKEN_BYTES, chain_keys
from warmroute.settings import SettingsError
from warmroute_bench.overhead.agents import MODEL, Agent
from warmroute_bench.overhead.cases import KB, Case, Kind
from warmroute_bench.worker.jobs import Job, Options

BLOCK_SIZE = 16
WORD = " lorem"  # The text of every chunk.
_TAG = b"turn-number-"
_DIGITS = 8


@dataclass(slots=True, eq=False)
class Turn:
    case: Case
    number: int
    body: bytes
    job: Job
    # The tokens in full blocks that it shares with the turn before.
    history_tokens: int
    _rendered: bytes = b""

    def render(self) -> bytes:
        """The token ids as JSON. They are kept, so this can be done before the clock starts."""
        if not self._rendered:
            self._rendered = msgspec.json.encode(self.job.token_ids(0, self.job.prompt_tokens))
        return self._rendered


def number_in(body: bytes) -> int | None:
    """A turn is named in its text, since the peers rewrite the JSON and drop headers."""
    if (start := body.rfind(_TAG)) < 0:
        return None
    return int(body[start + len(_TAG) :][:_DIGITS])


class Writer:
    def __init__(self, encoder: Encoder, seed: int) -> None:
        self._encoder = encoder
        self._seed = seed

    def round(self, case: Case, number: int, scale: float) -> tuple[list[Turn], list[Turn]]:
        """The first turns that prepare a round, and the turns that are measured."""
        conversations, turns = case.shape(scale)
        opening = case.kind is not Kind.COLD
        size = case.size_kb * KB - (turns + 1) * case.turn_bytes // 2 * opening
        numbers = count()
        played = [
            self._play(case, Agent(case, size, seed), numbers)
            for seed in (f"{self._seed} {case} {number} {n}" for n in range(conversations))
        ]
        first = [next(one) for one in played] if opening else []
        return first, [next(one) for _ in range(turns) for one in played]

    def _play(self, case: Case, agent: Agent, numbers: Iterator[int]) -> Iterator[Turn]:
        stream = case.kind is not Kind.WHOLE
        before: list[int] = []
        while True:
            number = next(numbers)
            agent.advance(f"{_TAG.decode()}{number:0{_DIGITS}}")
            if case.kind is Kind.BREAK:
                agent.break_cache()
            body = msgspec.json.encode(agent.body(stream))
            try:
                # Parsed afresh, since the encoder may keep or change what it is given.
                packed = self._encoder.encode(case.api, msgspec.json.decode(body)).packed
            except Unsupported as error:
                raise SettingsError(f"{case}: cannot tokenize the requests: {error}") from error
            keys = chain_keys(0, packed, BLOCK_SIZE)
            chunks = case.chunks if before else 1
            job = Job(
                keys,
                len(packed) // TOKEN_BYTES,
                chunks,
                options=Options(stream=stream),
                model=MODEL,
                adapter=None,
                packed=packed,
                pieces=[WORD] * chunks,
                cut_short=False,
            )
            shared = len(before)
            while shared and keys[shared - 1 : shared] != before[shared - 1 : shared]:
                shared -= 1
            yield Turn(case, number, body, job, shared * BLOCK_SIZE)
            before = keys
