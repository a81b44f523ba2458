"""Router processes, and a balancer that chooses among them by /ready."""

import asyncio
import signal
from contextlib import AsyncExitStack, suppress

import aiohttp

from tests.support.command import ANY_PORTS, read_until, started

_PROBE = aiohttp.ClientTimeout(total=1)


class RouterProcess:
    """One run of `warmroute serve`. A restart makes a new one."""

    def __init__(self, http):
        self.ready = self.killed = False
        self.log = ""
        self._http = http
        self._stack = AsyncExitStack()

    async def start(self, flags, env):
        command = started("serve", *flags, *ANY_PORTS, env=env)
        self._process = await self._stack.enter_async_context(command)
        serving = await read_until(self._process, r"serving on (\S+), admin on (\S+)")
        self.url, self.admin_url, self.log = serving[1], serving[2], serving.string
        for work in (self._read_log, self._probe):
            self._stack.push_async_callback(_cancel, asyncio.create_task(work()))

    async def kill(self):
        self.killed, self.ready = True, False
        await self._stack.aclose()

    async def freeze(self, seconds):
        self._process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self._process.send_signal(signal.SIGCONT)

    async def state(self):
        async with self._http.get(f"{self.admin_url}/api/workers") as response:
            return await response.json()

    async def _read_log(self):
        async for line in self._process.stdout:
            self.log += line.decode()

    async def _probe(self):
        while True:
            ready = False
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._http.get(f"{self.url}/ready", timeout=_PROBE) as response:
                    ready = response.status == 200
            self.ready = ready
            await asyncio.sleep(0.25)


class Balancer:
    """It runs in the client, which so knows each request's router. It retries nothing."""

    def __init__(self, http, flags, env):
        self.routers = {}
        self.every_run = []
        self._http = http
        self._command = flags, env

    async def start(self, slot):
        self.every_run.append(router := RouterProcess(self._http))
        await router.start(*self._command)
        self.routers[slot] = router

    async def choose(self, rng):
        while not (ready := [r for r in self.routers.values() if r.ready and not r.killed]):
            await asyncio.sleep(0.05)
        return rng.choice(ready)

    async def close(self):
        for router in self.every_run:
            await router.kill()


async def _cancel(task):
    task.cancel()
    await asyncio.wait([task])
