"""otel-tui, a viewer built on the OpenTelemetry Collector, read from its screen through tmux."""

import asyncio
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.pool import wait_for
from tests.support.vllm import free_port

_PATH = os.pathsep.join([str(Path(__file__).parents[2] / ".tools/bin"), os.environ["PATH"]])
_FIELD = re.compile(r"[├└]──([\w. ]+): ([^│║\n]*?) *[│║]")


def _program(name):
    if path := shutil.which(name, path=_PATH):
        return path
    reason = f"{name} is not installed; docs/telemetry.md says where to get it"
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(f"REAL OTLP RECEIVER NOT TESTED: {reason}")


class Viewer:
    def __init__(self, tmux, port):
        self.url = f"http://127.0.0.1:{port}"
        self._tmux = tmux

    async def press(self, *keys, until):
        """Returns the screen once it matches `until` and has stopped changing."""
        if keys:
            self._run("send-keys", *keys)
        deadline, before = time.monotonic() + 60, None
        while (screen := self._run("capture-pane", "-p")) != before or not re.search(until, screen):
            assert time.monotonic() < deadline, f"{until!r} never appeared:\n{screen}"
            before = screen
            await asyncio.sleep(0.1)
        return screen

    def _run(self, *arguments):
        return subprocess.check_output([*self._tmux, *arguments], encoding="utf-8")


def fields(screen):
    """The `name: value` lines of the details pane. Of two with one name, the upper."""
    return dict(reversed(_FIELD.findall(screen)))


@contextmanager
def otel_tui():
    port = free_port()
    viewer = [_program("otel-tui"), "--host=127.0.0.1", f"--http={port}", f"--grpc={free_port()}"]
    tmux = [_program("tmux"), "-u", "-f", os.devnull, "-L", f"warmroute-test-{port}"]
    # Its own metrics would take a fixed port, and AUTH_TOKEN would make it ask for a key.
    command = ["env", "-u", "AUTH_TOKEN", "LC_ALL=C.UTF-8", *viewer, "--disable-internal-metrics"]
    session = ["new-session", "-d", "-x", "300", "-y", "200", "-P", "-F", "#{pane_pid}"]
    pid = int(subprocess.check_output([*tmux, *session, *command]))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(listens)
        yield Viewer(tmux, port)
    finally:
        # It outlives a hang-up, so tmux cannot end it. tmux ends with it.
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
