"""Keeps one child running: starts it, and replaces it if it ends or hangs."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from warmroute.processes.seat import Seat, share_of
from warmroute.settings import Settings, SettingsError

log = logging.getLogger(__name__)

# A child that hangs still gets its share of new connections.
_SILENCE_SECONDS = 60
_FIRST_PAUSE_SECONDS = 0.1
_LAST_PAUSE_SECONDS = 30.0
# Beyond the time that requests get, for writing the last records.
_EXIT_SECONDS = 15.0


class Keeper:
    def __init__(self, seat: Seat, settings: Settings, others_serve: Callable[[], bool]) -> None:
        self.seat = seat
        self.serving = False
        self.restarts = 0
        # Fails if the first child does, since its successors would fail alike.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._settings = settings
        self._others_serve = others_serve
        self._line: Connection | None = None
        self._silent_seconds = 0
        self._problem: SettingsError | None = None

    def reload(self, settings: Settings) -> None:
        self._settings = settings
        if self._line:
            with suppress(OSError):
                self._line.send(share_of(settings))

    async def run(self) -> None:
        """When cancelled, it lets the child finish its requests. Cancelled again, it kills it."""
        loop, pause = asyncio.get_running_loop(), _FIRST_PAUSE_SECONDS
        while True:
            began = loop.time()
            try:
                ending = _describe(await self._run_child())
            except OSError as error:
                ending = f"could not be started ({error})"
            problem = self._problem or SettingsError(f"process {self.seat.number} {ending}")
            if not self.started.done():
                self.started.set_exception(problem)
                return
            lasted = loop.time() - began > _LAST_PAUSE_SECONDS
            pause = _FIRST_PAUSE_SECONDS if lasted else min(2 * pause, _LAST_PAUSE_SECONDS)
            log.error("%s; starting another in %.1f s", problem, pause)
            self.restarts += 1
            await asyncio.sleep(pause)

    async def _run_child(self) -> int:
        self._problem, self._silent_seconds = None, 0
        ours, theirs = Pipe()
        with ours:
            with theirs:
                child = await asyncio.create_subprocess_exec(
                    *(
                        sys.executable,
                        "-P",
                        "-m",
                        "warmroute.processes.child",
                        str(theirs.fileno()),
                    ),
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=(theirs.fileno(), *self.seat.inherited),
                    # So that Ctrl-C reaches only the parent, which stops the children in order.
                    start_new_session=True,
                )
            try:
                return await self._watch(child, ours)
            except asyncio.CancelledError:
                ours.close()
                grace = self._settings.shutdown_delay + self._settings.shutdown_timeout
                await _ended(child, grace + _EXIT_SECONDS)
                raise
            finally:
                self.serving = False
                with suppress(ProcessLookupError):
                    child.kill()
                await child.wait()

    async def _watch(self, child: asyncio.subprocess.Process, line: Connection) -> int:
        loop = asyncio.get_running_loop()
        seat = self.seat._replace(patient=self.started.done() and self._others_serve())
        line.send((seat, share_of(self._settings)))
        self._line = line
        loop.add_reader(line.fileno(), self._hear, line)
        try:
            # Counted in steps, so that time in which we were suspended is not held against it.
            while not await _ended(child, 1):
                self._silent_seconds += 1
                if self._silent_seconds > _SILENCE_SECONDS:
                    self._problem = SettingsError(f"process {seat.number} hangs")
                    child.kill()
            self._hear(line)
            return await child.wait()
        finally:
            self._line = None
            loop.remove_reader(line.fileno())

    def _hear(self, line: Connection) -> None:
        try:
            while line.poll():
                self._silent_seconds = 0
                if isinstance(message := line.recv(), SettingsError):
                    self._problem = message
                self.serving = message is True
                if self.serving and not self.started.done():
                    self.started.set_result(None)
        except (EOFError, OSError):
            self.serving = False
            asyncio.get_running_loop().remove_reader(line.fileno())


async def _ended(child: asyncio.subprocess.Process, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await child.wait()
    return child.returncode is not None


def _describe(status: int) -> str:
    return f"ended with status {status}" if status >= 0 else f"ended: {signal.strsignal(-status)}"
