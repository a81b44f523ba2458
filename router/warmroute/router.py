"""Puts the parts together and opens the two ports."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from random import Random

from warmroute.admin.app import Admin
from warmroute.control import Control
from warmroute.discovery.scouts import Scouts
from warmroute.fleet.client import open_session
from warmroute.fleet.fleet import Fleet
from warmroute.index.server import connect
from warmroute.insights.recorder import Recorder
from warmroute.insights.stabiliser import Stabiliser
from warmroute.listen import admin_port, close_connections, listen, main_port
from warmroute.processes.seat import Seat
from warmroute.proxy.app import Proxy
from warmroute.proxy.dispatch import Dispatcher
from warmroute.proxy.errors import ApiError
from warmroute.proxy.front import Front
from warmroute.proxy.gate import Gate
from warmroute.proxy.intake import Intake
from warmroute.proxy.tally import Tally
from warmroute.proxy.upstream import Upstream
from warmroute.replicas.books import Books
from warmroute.replicas.exchange import Exchange
from warmroute.scheduling.scheduler import POLICIES, Scheduler
from warmroute.settings import Settings, reveal
from warmroute.telemetry.setup import Parts, telemetry
from warmroute.tenants import Tenants
from warmroute.tls import server_context, worker_context

_READY_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Router:
    url: str
    admin_url: str
    fleet: Fleet
    control: Control

    def reload(self, new: Settings) -> None:
        self.control.reload(new)


@asynccontextmanager
async def run_router(settings: Settings, seat: Seat | None = None) -> AsyncIterator[Router]:
    """Serves until the block ends, then lets requests finish for up to `shutdown_timeout`.

    With a seat, it is one of several processes.
    """
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        tls, trust = server_context(settings), worker_context(settings)
        session = await enter(open_session(trust))
        redis = await enter(connect(reveal(settings.redis)))
        policy = POLICIES[settings.policy]()
        scheduler = Scheduler(policy, Random(), settings.max_hold, settings.max_queue)
        fleet = await enter(Fleet(settings, scheduler, session, redis))
        tally, tenants, intake = Tally(), Tenants(settings), Intake(fleet, settings)
        upstream = stack.enter_context(closing(Upstream(trust)))
        dispatcher = Dispatcher(scheduler, Gate(fleet), upstream, tally)
        scouts = await enter(Scouts(settings.discover, trust))
        control = Control(settings, fleet, tenants, scouts)
        await scouts.first_look()
        await fleet.first_look()
        # An embedded server has no other routers.
        if settings.redis:
            exchange = await enter(Exchange(redis, Books(fleet, tenants, control)))
            scheduler.on_change, control.announce = exchange.changed.set, exchange.order
            dispatcher.stored.registry = exchange
        if settings.stabilise:
            intake.editor = Stabiliser().edit
        recorder = await enter(Recorder(settings, fleet, redis)) if settings.insights else None
        if recorder:
            dispatcher.observers.append(recorder.observe)
        read = await enter(
            telemetry(settings, Parts(fleet, intake, dispatcher, tally, recorder, scouts))
        )

        admin = Admin(fleet, control, tally, recorder, read, reveal(settings.admin_token))
        proxy = Proxy(fleet, Front(settings, tenants, tally), intake, dispatcher)
        app, main = proxy.app(), main_port(settings, tls)
        if settings.shutdown_delay:
            close_connections(app, lambda: fleet.stopping)
        if seat is None:
            admin_url = await enter(listen(admin.app(), admin_port(settings, tls)))
            url = await enter(listen(app, main))
        else:
            while seat.patient and fleet.why_unready():
                await asyncio.sleep(_READY_POLL_SECONDS)
            admin_url = await enter(seat.serve_admin(admin.app(), read, admin_port(settings, None)))
            url = await enter(seat.serve_main(app, main))

        def cut_short() -> None:
            for worker in fleet.workers:
                worker.abort_exchanges(ApiError(503, "the router is stopping (shutdown_timeout)"))

        try:
            yield Router(url, admin_url, fleet, control)
        finally:
            # Balancers go on sending requests for a while after a router is told to stop.
            fleet.stopping = True
            await asyncio.sleep(settings.shutdown_delay)
            asyncio.get_running_loop().call_later(settings.shutdown_timeout, cut_short)
