"""Routers as child processes on loopback: warmroute, and the peers smg and vllm-router."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from warmroute.settings import ENV_PREFIX, SettingsError
from warmroute_bench.overhead.usage import command_line, family
from warmroute_bench.worker import WorkerConfig
from warmroute_bench.worker.publisher import Endpoints, free_ports

START_SECONDS = 120
STOP_SECONDS = 15
KV_AWARE = "--policy=kv_aware"
KV_LOOKUPS = "vllm_router_kv_placement_lookups_total"
PEER_FLAGS = {
    "vllm-router": (),
    "smg": ("launch", "--backend=vllm", "--disable-tokenizer-autoload"),
}


@dataclass(frozen=True, slots=True)
class Running:
    url: str
    admin_url: str  # Has /metrics.
    pids: list[int]


@asynccontextmanager
async def run_warmroute(workers: Sequence[str], wrap: Sequence[str]) -> AsyncIterator[Running]:
    """With default settings. `wrap` is a command to run it under, whose own CPU is left out."""
    port, admin_port = free_ports(2)
    url, admin_url = _url(port), _url(admin_port)
    command = [sys.executable, "-m", "warmroute", "serve", f"--port={port}"]
    command += [f"--admin-port={admin_port}", *(f"--worker={worker}" for worker in workers)]

    async def ready(http: aiohttp.ClientSession) -> bool:
        async with http.get(url + "/ready") as one, http.get(admin_url + "/api/tokenizers") as two:
            states = [entry["status"] for entry in (await two.json())["tokenizers"]]
            return one.ok and bool(states) and not states[0].startswith("loading")

    async with _process([*wrap, *command], ready) as pid:
        pids = family(next((p for p in family(pid) if command_line(p) == command), pid))
        try:
            yield Running(url, admin_url, pids)
        finally:
            # A profiler writes its results when its child ends.
            with suppress(ProcessLookupError):
                os.kill(pids[0], signal.SIGTERM)


@asynccontextmanager
async def run_peer(
    name: str,
    program: Path,
    flags: Sequence[str],
    workers: Mapping[str, Endpoints],
    config: WorkerConfig,
) -> AsyncIterator[Running]:
    port, metrics_port = free_ports(2)
    command = [
        *(str(program), *PEER_FLAGS[name], *flags),
        *("--host=127.0.0.1", f"--port={port}", "--worker-startup-check-interval=1"),
        *("--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"),
        *("--log-level=error", "--worker-urls", *workers),
    ]
    if KV_AWARE in flags:
        command += [
            f"--kv-event-model={config.model}",
            f"--kv-event-block-size={config.block_size}",
        ]
        for url, events in workers.items():
            command += [f"--kv-event-source={url}={events.live}"]
            command += [f"--kv-event-replay-source={url}={events.replay}"]

    async def ready(http: aiohttp.ClientSession) -> bool:
        async with http.get(_url(port) + "/workers") as response:
            listed = (await response.json())["workers"]
        return bool(sum(worker["is_healthy"] for worker in listed) == len(workers))

    async with _process(command, ready) as pid:
        try:
            yield Running(_url(port), _url(metrics_port), family(pid))
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


@asynccontextmanager
async def _process(
    command: list[str], ready: Callable[[aiohttp.ClientSession], Awaitable[bool]]
) -> AsyncIterator[int]:
    """Gives its id once it is ready, and then waits for the caller to end it."""
    env = {k: v for k, v in os.environ.items() if not k.startswith((ENV_PREFIX, "OTEL_"))}
    with tempfile.TemporaryFile() as log:
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            )
        except OSError as error:
            raise SettingsError(f"cannot run {command[0]}: {error.strerror}") from None
        patience = 0
        try:
            if not await _becomes_ready(process, ready):
                log.seek(0)
                output = log.read()[-2000:].decode(errors="replace")
                raise SettingsError(f"{command[0]} did not start:\n{output}")
            patience = STOP_SECONDS
            yield process.pid
        finally:
            await asyncio.wait([ended := asyncio.create_task(process.wait())], timeout=patience)
            for pid in [] if ended.done() else family(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM if not patience else signal.SIGKILL)
            await ended


async def _becomes_ready(
    process: asyncio.subprocess.Process, ready: Callable[[aiohttp.ClientSession], Awaitable[bool]]
) -> bool:
    with suppress(TimeoutError):
        async with aiohttp.ClientSession() as http, asyncio.timeout(START_SECONDS):
            while process.returncode is None:
                with suppress(aiohttp.ClientError):
                    if await ready(http):
                        return True
                await asyncio.sleep(0.1)
    return False
