"""Prints the longest that insights keep the event loop waiting over bodies near the limits."""

import asyncio
import dataclasses
import time

import msgspec
import uvloop

from tests.insights.cost import FINISHED, capturing, fresh_recorder, take
from tests.support.cluster import chat, text
from warmroute.api import Api
from warmroute.process import settle_heap
from warmroute.scheduling.request import Usage


def contents():
    yield "99,999 messages", [f"line {n}" for n in range(99_995)]
    yield "20 MB in 3 messages", [text(50_000) * 100, "Yes.", "And?"]
    yield "20 MB in 4,000 messages", [text(1200, n % 50) + f" {n}" for n in range(3999)]
    yield "1.4 MB in 14,000 messages", [text(15, n) for n in range(13_999)]


def replace(record, **changes):
    kind = msgspec.structs if isinstance(record, msgspec.Struct) else dataclasses
    return kind.replace(record, **changes)


def pretend(finished, body):
    """As if a worker had answered this body, which would take a simulated one too long."""
    ticket, prompt = finished.ticket, finished.worker.reader.encoder.encode(Api.CHAT, body)
    match = replace(ticket.match, keys=prompt.keys(1, ticket.target.cache.block_size))
    return replace(
        finished,
        call=replace(finished.call, raw=msgspec.json.encode(body)),
        ticket=replace(ticket, job=replace(ticket.job, prompt=prompt), match=match),
        usage=Usage(prompt.token_count, prompt.token_count, 1),
    )


async def longest_wait(work):
    """By the process's CPU time where that is less, so that a busy machine adds little."""
    task, longest = asyncio.create_task(work), 0.0
    while not task.done():
        wall, cpu = time.monotonic(), time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, min(time.monotonic() - wall, time.process_time() - cpu))
    await task
    return longest


async def main():
    print(f"{'Milliseconds':28}{'first':>10}{'appended':>10}{'a break':>10}")
    async with capturing() as router:
        await router.post(chat("Hi"))
        for name, lines in contents():
            longer = [*lines, "Yes.", "More."]
            bodies = chat(*lines), chat(*longer), chat(*longer, "Yes.", system="Be brief.")
            turns = [pretend(FINISHED[0], body) for body in bodies]
            del bodies
            settle_heap()
            async with fresh_recorder(router) as (recorder, _):
                waits = [await longest_wait(take(recorder, [turn])) for turn in turns]
                assert recorder.breaks == {"system_prompt": 1}, recorder.breaks
            print(f"{name:28}" + "".join(f"{wait * 1e3:10.1f}" for wait in waits), flush=True)


if __name__ == "__main__":
    uvloop.run(main())
