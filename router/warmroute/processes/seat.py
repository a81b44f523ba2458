"""What the parent gives a child: its share of the settings, and where it listens."""

import math
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
from aiohttp import web

from warmroute.listen import Port, bound, serve, url_of
from warmroute.processes.totals import Reading
from warmroute.settings import Settings
from warmroute.telemetry.series import Distribution, Family, Numbers

# These guard memory, so they hold for the whole.
_DIVIDED = (
    "max_requests",
    "max_connections",
    "max_queue",
    "prompt_memory_bytes",
    "insights_memory_bytes",
)
# On a child's private admin socket only.
FAMILIES_PATH = "/families"


class Seat(NamedTuple):
    number: int
    admin_socket: Path
    # Descriptors of the main port. With none, the child binds that port beside the others.
    inherited: tuple[int, ...]
    # Others are serving, so it takes no connection until it is ready.
    patient: bool

    @asynccontextmanager
    async def serve_main(self, app: web.Application, port: Port) -> AsyncIterator[str]:
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.socket(fileno=each)) for each in self.inherited]
            sockets = sockets or stack.enter_context(bound(port, shared=True))
            async with serve(app, port, sockets):
                yield url_of(port, sockets)

    @asynccontextmanager
    async def serve_admin(
        self, app: web.Application, read: Callable[[], list[Family]], port: Port
    ) -> AsyncIterator[str]:
        async def send_families(_: web.Request) -> web.Response:
            families = read()
            numbers = [family for family in families if isinstance(family, Numbers)]
            distributions = [family for family in families if isinstance(family, Distribution)]
            reading = Reading(os.getpid(), numbers, distributions)
            return web.Response(body=msgspec.msgpack.encode(reading))

        app.router.add_get(FAMILIES_PATH, send_families)
        # A child that was killed has left its socket behind.
        self.admin_socket.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as private:
            private.bind(str(self.admin_socket))
            async with serve(app, port, [private]):
                yield self.admin_socket.as_uri()


def share_of(settings: Settings) -> Settings:
    shares = {name: math.ceil(getattr(settings, name) / settings.processes) for name in _DIVIDED}
    return settings.model_copy(update=shares)
