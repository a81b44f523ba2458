"""Sends turns over kept-alive connections, and times each to the first byte of its answer."""

import asyncio
import time
from collections.abc import Iterator

import aiohttp

from warmroute_bench.overhead.turns import WORD, Turn
from warmroute_bench.overhead.workers import Flight, Flights

_HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
_CHUNK = f'"{WORD}"'.encode()


class Failed(Exception):
    """A router did not deliver a whole answer."""


async def play(
    http: aiohttp.ClientSession,
    url: str,
    flights: Flights,
    turns: list[Turn],
    concurrency: int,
) -> list[Flight]:
    """`flights` is where the workers look them up."""
    sent = [Flight(turn) for turn in turns]
    flights.update((flight.turn.number, flight) for flight in sent)

    async def send_from(queue: Iterator[Flight]) -> None:
        for flight in queue:
            await _send(http, url, flight)

    queue = iter(sent)
    tasks = [asyncio.create_task(send_from(queue)) for _ in range(concurrency)]
    try:
        await asyncio.gather(*tasks)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Failed(f"a request failed: {error!r}") from error
    finally:
        for task in tasks:
            task.cancel()
    return sent


async def _send(http: aiohttp.ClientSession, url: str, flight: Flight) -> None:
    turn, rest = flight.turn, b""
    started = time.perf_counter()
    async with http.post(url + turn.case.api.path, data=turn.body, headers=_HEADERS) as response:
        if response.status != 200:
            raise Failed(f"status {response.status}: {(await response.text())[:200]}")
        async for data in response.content.iter_any():
            flight.first_byte_seconds = flight.first_byte_seconds or time.perf_counter() - started
            data = rest + data
            flight.chunks += data.count(_CHUNK)
            rest = data[1 - len(_CHUNK) :]
            flight.chunk_arrived.set()
        flight.headers = response.headers
    if flight.worker is None or flight.chunks < turn.job.output_tokens:
        raise Failed(f"{flight.chunks} of {turn.job.output_tokens} chunks arrived")
    # Only now, or encoding the events would delay the client, whose event loop this is.
    flight.worker.announce(turn)
    await asyncio.sleep(0)
