"""Fits the engine model's timing to a live worker."""

import asyncio
import secrets
from itertools import combinations
from random import Random
from typing import NamedTuple

import numpy as np

from warmroute.api import Api
from warmroute.fleet.client import WorkerClient, WorkerError, open_session
from warmroute.fleet.facts import Metrics
from warmroute.settings import SettingsError
from warmroute_bench.live.endpoint import Endpoint
from warmroute_bench.profiles import Profile
from warmroute_bench.results import Record
from warmroute_bench.traffic.client import Client
from warmroute_bench.traffic.words import filler

_SHORTEST_PROMPT, _LONGEST_PROMPT = 64, 131_072
_FEWEST_LENGTHS = 3
_DECODE_TOKENS = 24
_BATCH = 4


class Sample(NamedTuple):
    terms: tuple[float, ...]
    seconds: float


async def fit_worker(endpoint: Endpoint, seconds: float) -> tuple[Profile, float]:
    """Gives the profile, and its mean relative error on the timings that it was fitted to."""
    endpoint = await endpoint.checked()
    capacity = await _capacity(endpoint)
    longest = min(endpoint.max_context, capacity, _LONGEST_PROMPT) / 1.25 - _DECODE_TOKENS
    rng = Random(secrets.randbits(64))
    prefills, decodes, words = [], [], _SHORTEST_PROMPT
    async with endpoint.client() as client:
        await _ask(endpoint, client, filler(rng, words), _DECODE_TOKENS)  # A first one is slow.
        while True:
            cold = await _ask(endpoint, client, text := filler(rng, words), 1)
            text += " " + filler(rng, words // 4)
            warm = await _ask(endpoint, client, text, _DECODE_TOKENS)
            prefills += [_prefill(cold), _prefill(warm)]
            decodes.append(_decode([warm]))
            if words == _SHORTEST_PROMPT:
                decodes.append(await _batch(endpoint, client, text))
            slow = prefills[-2].seconds >= seconds and len(prefills) >= 2 * _FEWEST_LENGTHS
            if slow or (words := words * 2) > longest:
                break
        decodes.append(await _batch(endpoint, client, text))
    (base, per_token, per_pair), prefill_errors = solve(prefills)
    (step, per_held), decode_errors = solve(decodes)
    profile = Profile(
        name=f"{endpoint.model} (fitted)",
        prefill_base=base,
        prefill_per_token=per_token,
        prefill_per_pair=per_pair,
        decode_base=max(step, 1e-6),
        decode_per_held_token=per_held,
        capacity_tokens=capacity,
        kv_bytes_per_token=1,
    )
    return profile, float(np.mean([*prefill_errors, *decode_errors]))


def solve(samples: list[Sample]) -> tuple[list[float], list[float]]:
    """Coefficients, none negative, with the least squared relative error; and those errors."""
    rows = np.array([np.divide(terms, seconds) for terms, seconds in samples])
    count = rows.shape[1]
    candidates = []
    for size in range(1, count + 1):
        for used in map(list, combinations(range(count), size)):
            weights = np.zeros(count)
            weights[used] = np.linalg.lstsq(rows[:, used], np.ones(len(rows)))[0]
            if weights.min() >= 0:
                candidates.append(weights)
    best = min(candidates, key=lambda weights: float(np.linalg.norm(rows @ weights - 1)))
    return best.tolist(), np.abs(rows @ best - 1).tolist()


def describe(profile: Profile, error: float) -> str:
    prefill = profile.prefill_base + profile.chunk_time(1000, 0)
    return (
        f"{profile.name}: {prefill * 1000:,.0f} ms to prefill 1,000 tokens, then "
        f"{profile.decode_time(1, 1000) * 1000:.1f} ms a token; room for "
        f"{profile.capacity_tokens:,} tokens.\nIt is {error:.0%} off its own timings on average."
    )


async def _capacity(endpoint: Endpoint) -> int:
    async with open_session() as session:
        try:
            metrics = await WorkerClient(session, endpoint.url, endpoint.api_key).metrics()
        except WorkerError as error:
            raise SettingsError(f"{endpoint.url}: {error}") from None
    if metrics.started is None and metrics == Metrics():
        raise SettingsError(f"{endpoint.url}: it has no vLLM /metrics to give the cache's size")
    return metrics.capacity_tokens


async def _ask(endpoint: Endpoint, client: Client, text: str, tokens: int) -> Record:
    body = endpoint.body([{"role": "user", "content": text}], tokens)
    await client.send(Api.CHAT, body, record := Record(client.now))
    if record.error:
        raise SettingsError(f"{endpoint.url}: {record.error}")
    if record.cached_tokens is None:
        raise SettingsError(f"{endpoint.url}: start it with --enable-prompt-tokens-details")
    return record


async def _batch(endpoint: Endpoint, client: Client, cached_text: str) -> Sample:
    asked = (_ask(endpoint, client, cached_text, _DECODE_TOKENS) for _ in range(_BATCH))
    return _decode(await asyncio.gather(*asked))


def _prefill(record: Record) -> Sample:
    earlier = record.cached_tokens or 0
    new = record.prompt_tokens - earlier
    return Sample((1, new, new * (earlier + new / 2)), record.ttft or 0.0)


def _decode(batch: list[Record]) -> Sample:
    """From the request that began last, since no prefill interrupted it."""
    last = max(batch, key=lambda record: record.first_token or 0)
    held = sum(record.prompt_tokens + record.output_tokens / 2 for record in batch)
    seconds = (last.duration or 0) - (last.ttft or 0)
    return Sample((1, held), seconds / max(last.output_tokens - 1, 1))
