"""One child: a whole router, which stops when its line to the parent closes.

That happens however the parent ends, even by SIGKILL. Settings come down the line, since a
command line or an environment would show their secrets. Heartbeats go up it.
"""

import asyncio
import select
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from warmroute.process import run_until_signal, set_up_logging, settle_heap
from warmroute.processes.seat import Seat
from warmroute.router import Router, run_router
from warmroute.settings import Settings, SettingsError
from warmroute.tasks import keep_running, stop

_HEARTBEAT_SECONDS = 1.0


class _Child:
    def __init__(self, line: Connection, seat: Seat, settings: Settings) -> None:
        self._line = line
        self._seat = seat
        self._settings = settings
        self._router: Router | None = None
        self._stopping = False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._task = asyncio.create_task(self._serve())
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop)
        loop.add_reader(self._line.fileno(), self._hear)
        heart = keep_running(self._beat, "reporting to the parent process")
        try:
            await self._task
        except SettingsError as error:
            self._say(error)
        finally:
            await stop([heart])

    async def _serve(self) -> None:
        async with run_router(self._settings, self._seat) as self._router:
            # A reload may have come while it started.
            self._router.reload(self._settings)
            settle_heap()
            self._say(True)
            await asyncio.Event().wait()

    def _stop(self) -> None:
        # A service manager may signal every process, and that is not a second request to stop.
        if not self._stopping:
            self._stopping = True
            self._task.cancel()

    def _hear(self) -> None:
        try:
            self._settings = self._line.recv()
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(self._line.fileno())
            self._stop()
        else:
            if self._router:
                self._router.reload(self._settings)

    async def _beat(self) -> None:
        while True:
            self._say(self._router is not None)
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    def _say(self, serving: bool | SettingsError) -> None:
        # A line that is full, as when the parent is suspended, must not hold up requests.
        with suppress(OSError):
            if select.select([], [self._line], [], 0)[1]:
                self._line.send(serving)


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    line = Connection(int(sys.argv[1]))
    seat, settings = line.recv()
    set_up_logging(settings.log_level, settings.log_format, process=seat.number)
    try:
        run_until_signal(_Child(line, seat, settings).run())
    finally:
        # If the parent was killed, the last child clears up.
        seat.admin_socket.unlink(missing_ok=True)
        with suppress(OSError):
            seat.admin_socket.parent.rmdir()


if __name__ == "__main__":
    main()
