"""What a live benchmark compares: our router under a policy, or an endpoint as it is."""

import os
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from warmroute.settings import SettingsError, load_settings, reveal
from warmroute_bench.live.endpoint import Endpoint
from warmroute_bench.live.player import play
from warmroute_bench.live.router import own_router
from warmroute_bench.report.terminal import progress_bar
from warmroute_bench.results import Cell, Result
from warmroute_bench.sweep import Sweep

_NAMED_URL = re.compile(r"(?:([^=/]+)=)?(https?://[^\s/@?#]+(?:/[^\s?#]*)?)")
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)


class Contender(NamedTuple):
    name: str
    start: Callable[[], AbstractAsyncContextManager[Endpoint]]  # Called for each run.


def policies(
    names: Sequence[str],
    workers: list[str] | None,
    tokenizer: str | None = None,
    model: str | None = None,
    session_header: str | None = None,
) -> tuple[list[Contender], int]:
    """And the number of workers, which may come from the environment."""
    settings = load_settings({"worker": workers}, os.environ, None)
    key = reveal(settings.worker_api_key)

    @asynccontextmanager
    async def start(policy: str) -> AsyncIterator[Endpoint]:
        async with own_router(settings.workers, policy, tokenizer) as url:
            yield Endpoint(url, model, key, session_header)

    return [Contender(name, partial(start, name)) for name in names], len(settings.workers)


def endpoints(
    urls: Sequence[str], model: str | None, api_key: str | None, session_header: str | None
) -> list[Contender]:
    if session_header is not None and not _HEADER_NAME.fullmatch(session_header):
        raise SettingsError(f"--session-header: {session_header!r} is not a header's name")
    contenders = []
    for text in urls:
        if not (match := _NAMED_URL.fullmatch(text)):
            raise SettingsError(
                "--url takes a URL like http://gateway:8000/v1, with no credentials"
            )
        url = match[2].rstrip("/").removesuffix("/v1")
        endpoint = Endpoint(url, model, api_key, session_header)
        contenders.append(Contender(match[1] or url, partial(_as_it_is, endpoint)))
    return contenders


@asynccontextmanager
async def _as_it_is(endpoint: Endpoint) -> AsyncIterator[Endpoint]:
    yield endpoint


async def compare(
    contenders: Sequence[Contender],
    sweep: Sweep,
    cells: Sequence[Cell],
    seconds: float,
    on_result: Callable[[Result], None],
) -> None:
    """One run at a time, since the contenders may share their workers."""
    names = [contender.name for contender in contenders]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise SettingsError(f"--url: {min(repeated)} is listed twice")
    context = sweep.max_context
    # A fault shows before the first run. All get the lowest limit, and so the same turns.
    for _, start in contenders if len(contenders) > 1 else ():
        async with start() as endpoint:
            context = int(min(context, (await endpoint.checked()).max_context))
    runs = [(cell, contender) for cell in cells for contender in contenders]
    with progress_bar() as progress:
        task = progress.add_task("", total=len(runs))

        def show(done: int, share: float) -> None:
            progress.update(task, completed=done + share)

        for done, (cell, (name, start)) in enumerate(runs):
            progress.update(task, description=name)
            workload = replace(sweep.workload(cell.seed), max_context=context)
            async with start() as endpoint:
                ready = await endpoint.checked()
                on_result(await play(ready, workload, cell, name, seconds, partial(show, done)))
