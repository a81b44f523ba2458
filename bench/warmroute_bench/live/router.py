"""`warmroute serve` as a child process, so that it shares no event loop with the load."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import aiohttp

from warmroute.settings import ENV_PREFIX, SettingsError

_LOCAL = (
    *("--host=127.0.0.1", "--port=0", "--admin-host=127.0.0.1", "--admin-port=0"),
    "--log-level=info",
)
# Other settings are those of a router in service: its Redis, tenants, limits and collector.
_INHERITED = ("WORKER_API_KEY", "WORKER_CA", "TOKENIZER", "MAX_HOLD", "MAX_QUEUE", "STALL_TIMEOUT")
_SERVING = re.compile(r"serving on (\S+), admin on (\S+)")


@asynccontextmanager
async def own_router(
    workers: Sequence[str], policy: str, tokenizer: str | None = None
) -> AsyncIterator[str]:
    """Gives the URL of a router that has learned nothing yet and can use every worker."""
    flags = [*_LOCAL, f"--policy={policy}", *(f"--worker={url}" for url in workers)]
    flags += [f"--tokenizer={tokenizer}"] if tokenizer else []
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "warmroute", "serve", *flags),
        stdin=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        env={
            name: value
            for name, value in os.environ.items()
            if not name.startswith(ENV_PREFIX) or name.removeprefix(ENV_PREFIX) in _INHERITED
        },
    )
    assert process.stderr
    ports: asyncio.Future[re.Match[str] | None] = asyncio.get_running_loop().create_future()
    reading = asyncio.create_task(_pass_on_warnings(process.stderr, ports))
    try:
        if not (urls := await ports):
            raise SettingsError("the router did not start")
        await _check_workers(urls[2])
        yield urls[1]
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()
        reading.cancel()


async def _pass_on_warnings(
    log: asyncio.StreamReader, ports: asyncio.Future[re.Match[str] | None]
) -> None:
    async for raw in log:
        line = raw.decode(errors="replace")
        if " INFO " not in line:
            sys.stderr.write(line)
        elif not ports.done() and (urls := _SERVING.search(line)):
            ports.set_result(urls)
    if not ports.done():
        ports.set_result(None)


async def _check_workers(admin_url: str) -> None:
    async with aiohttp.ClientSession() as http, http.get(admin_url + "/api/workers") as response:
        for worker in (await response.json())["workers"]:
            if worker["problem"]:
                raise SettingsError(f"{worker['url']}: {worker['problem']}")
