"""Background tasks that neither die nor fail in silence."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

log = logging.getLogger(__name__)

_RESTART_SECONDS = 5.0


def keep_running(work: Callable[[], Awaitable[None]], doing: str) -> asyncio.Task[None]:
    async def run() -> None:
        last_error = ""
        while True:
            try:
                await work()
                return
            except Exception as error:
                if repr(error) != last_error:
                    log.exception("failed while %s; trying again", doing)
                last_error = repr(error)
            await asyncio.sleep(_RESTART_SECONDS)

    return asyncio.create_task(run())


async def stop(tasks: Iterable[asyncio.Task[None]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
