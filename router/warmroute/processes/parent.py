"""Holds the ports and the embedded Valkey for the children. No request passes through it."""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import SecretStr

from warmroute.index.server import embedded_server
from warmroute.listen import admin_port, bound, listen, main_port, url_of
from warmroute.processes.admin import JointAdmin
from warmroute.processes.keeper import Keeper
from warmroute.processes.seat import Seat
from warmroute.settings import Settings, reloaded, reveal
from warmroute.tasks import stop
from warmroute.tls import server_context

# Only Linux spreads connections over sockets that share a port. Elsewhere the children
# accept from one socket.
_SOCKET_EACH = sys.platform == "linux"


@dataclass(slots=True)
class Parent:
    url: str
    admin_url: str
    _settings: Settings
    # What the parent chose for the children.
    _chosen: dict[str, object]
    _keepers: list[Keeper]

    def reload(self, new: Settings) -> None:
        self._settings = reloaded(self._settings, new)
        for keeper in self._keepers:
            keeper.reload(self._settings.model_copy(update=self._chosen))


@asynccontextmanager
async def run_processes(settings: Settings) -> AsyncIterator[Parent]:
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        tls = server_context(settings)
        main, holding = main_port(settings, tls), stack.enter_context(ExitStack())
        # Bound but not listening: this settles port 0, and fails if another router has the port.
        sockets = holding.enter_context(bound(main))
        inherited = () if _SOCKET_EACH else tuple(each.fileno() for each in sockets)
        redis = settings.redis or SecretStr(await enter(embedded_server()))
        chosen = {"port": sockets[0].getsockname()[1], "redis": redis}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="warmroute-")))
        keepers: list[Keeper] = [
            Keeper(
                Seat(number, folder / f"{number}.sock", inherited, patient=False),
                settings.model_copy(update=chosen),
                lambda: any(keeper.serving for keeper in keepers),
            )
            for number in range(settings.processes)
        ]
        admin = await enter(JointAdmin(keepers, reveal(settings.admin_token)))
        admin_url = await enter(listen(admin.app(), admin_port(settings, tls)))
        stack.push_async_callback(stop, [asyncio.create_task(keeper.run()) for keeper in keepers])
        # Our copy would keep the port open after the children have closed it.
        stack.callback(holding.close)
        await asyncio.gather(*(keeper.started for keeper in keepers))
        yield Parent(url_of(main, sockets), admin_url, settings, chosen, keepers)
