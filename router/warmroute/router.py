"""Puts the parts together and opens the two ports."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from random import Random

from aiohttp import web
from yarl import URL

from warmroute.admin.app import Admin
from warmroute.fleet.client import open_session
from warmroute.fleet.fleet import Fleet
from warmroute.index.server import connect
from warmroute.insights.recorder import Recorder
from warmroute.insights.stabiliser import Stabiliser
from warmroute.proxy.app import Proxy
from warmroute.proxy.dispatch import Dispatcher
from warmroute.proxy.gate import Gate
from warmroute.proxy.tally import Tally
from warmroute.scheduling.scheduler import POLICIES, Scheduler
from warmroute.settings import Settings, SettingsError, reveal

_BACKLOG = 4096


@dataclass(frozen=True, slots=True)
class Router:
    url: str
    admin_url: str
    fleet: Fleet


@asynccontextmanager
async def run_router(settings: Settings) -> AsyncIterator[Router]:
    """Serves until the block ends, then lets requests finish for up to `shutdown_timeout`."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        redis = await enter(connect(reveal(settings.redis)))
        session = await enter(open_session())
        policy = POLICIES[settings.policy]()
        scheduler = Scheduler(policy, Random(), settings.max_hold, settings.max_queue)
        fleet = await enter(Fleet(settings, scheduler, session, redis))
        tally = Tally()
        dispatcher = Dispatcher(scheduler, Gate(scheduler, fleet.workers), session, tally)
        proxy = Proxy(fleet, dispatcher, tally, settings.max_body_bytes)
        if settings.stabilise:
            proxy.intake.editor = Stabiliser().edit
        recorder = await enter(Recorder(settings, fleet, redis)) if settings.insights else None
        if recorder:
            dispatcher.observers.append(recorder.observe)
        admin = Admin(fleet, tally, recorder, reveal(settings.admin_token)).app()
        grace = settings.shutdown_timeout
        admin_url = await enter(
            _listen(admin, settings.admin_host, settings.admin_port, "admin-", 1)
        )
        url = await enter(_listen(proxy.app(), settings.host, settings.port, "", grace))
        yield Router(url, admin_url, fleet)


@asynccontextmanager
async def _listen(
    app: web.Application, host: str, port: int, flag: str, grace: float
) -> AsyncIterator[str]:
    # Cancelling a handler when its client leaves is what aborts the worker's request.
    # aiohttp waits for its timeout twice: before and after it cuts off request bodies.
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=grace / 2
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            raise SettingsError(
                f"cannot listen on {host}:{port} ({reason}); change --{flag}host or --{flag}port"
            ) from None
        yield str(URL.build(scheme="http", host=host, port=runner.addresses[0][1]))
    finally:
        await runner.cleanup()
