"""Compares warmroute with the real smg and vllm-router, on the same simulated workers.

Every router and worker is a process of its own, on loopback. It needs Linux.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import aiohttp

from scripts.peer_setup import add_folder_flag, install, worker_processes
from tests.support.vllm import free_port
from warmroute.process import run_until_signal
from warmroute.settings import SettingsError
from warmroute_bench import options
from warmroute_bench.live.contenders import Contender, compare
from warmroute_bench.live.endpoint import Endpoint
from warmroute_bench.live.router import own_router
from warmroute_bench.profiles import PROFILES
from warmroute_bench.report import Report, present
from warmroute_bench.results import Cell
from warmroute_bench.sweep import Sweep
from warmroute_bench.worker import WorkerConfig, write_tokenizer

WORKERS = 4
# Prompts, replies, pauses and caches are all a quarter of their size, so that a run is short.
SCALE = 0.25
TRACE = "agents:opening_tokens=24000,think_seconds=2.5"
PROFILE = PROFILES["32b-2xh100"]
CONFIG = WorkerConfig(
    profile=PROFILE, capacity_tokens=int(PROFILE.capacity_tokens * SCALE), byte_hashes=True
)
SESSION_HEADER = "x-session-id"
START_SECONDS = 120

SMG = "smg", "launch", "--backend=vllm", "--disable-tokenizer-autoload", "--log-level=error"
KV_AWARE = "--policy=kv_aware"
VLLM_ROUTER = "vllm-router", "--log-level=error"
# vllm-router's own admission, which is told the workers' true capacity and speeds.
PROGRAMS = {
    "program_scheduling_enable_key": "auto",
    "global_queue": True,
    "binding_strategy": "least_program_count",
    "token_capacity_per_dp_rank": CONFIG.capacity_tokens,
    "prefill_cost_model": {
        "intercept_seconds": PROFILE.prefill_base,
        "linear_seconds_per_1k_tokens": PROFILE.prefill_per_token * 1e3,
        "quadratic_seconds_per_1k_tokens_squared": PROFILE.prefill_per_pair * 1e6 / 2,
        "decode_throughput_alpha": 0.15,
    },
    "decode_throughput_model": {
        "fixed_step_seconds": PROFILE.decode_base,
        "batch_step_seconds_per_request": 0,
        "context_step_seconds_per_token": PROFILE.decode_per_held_token,
    },
}
# Each peer's command, and whether its clients name their conversations.
PEERS = {
    "smg": ((*SMG, "--policy=cache_aware"), False),
    "smg-sticky": (
        (
            *SMG,
            "--policy=cache_aware",
            "--sticky-sessions",
            "--routing-key-headers",
            SESSION_HEADER,
        ),
        True,
    ),
    # At its default threshold of 64, a shared system prompt draws everyone to one worker.
    "vllm-router": ((*VLLM_ROUTER, "--policy=cache_aware", "--balance-abs-threshold=4"), False),
    "vllm-router-affinity": (
        (*VLLM_ROUTER, KV_AWARE, "--kv-aware-session-affinity-ttl-secs=600"),
        True,
    ),
    "vllm-router-programs": (
        (
            *(*VLLM_ROUTER, "--policy=consistent_hash", "--enable-program-scheduling"),
            f"--program-scheduling-config-json={json.dumps(PROGRAMS)}",
        ),
        True,
    ),
}
OURS = "warmroute", "round-robin"


@asynccontextmanager
async def peer_router(folder, command, workers):
    port = free_port()
    flags = [
        *command[1:],
        *("--host=127.0.0.1", f"--port={port}", "--worker-startup-check-interval=1"),
        *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
        *("--worker-urls", *workers),
    ]
    if KV_AWARE in command:
        flags += [f"--kv-event-model={CONFIG.model}", f"--kv-event-block-size={CONFIG.block_size}"]
        for url, events in workers.items():
            flags += [f"--kv-event-source={url}={events.live}"]
            flags += [f"--kv-event-replay-source={url}={events.replay}"]
    with subprocess.Popen([install(folder, command[0]), *flags], stdout=sys.stderr) as process:
        try:
            await wait_for_workers(url := f"http://127.0.0.1:{port}", process)
            yield url
        finally:
            process.kill()


async def wait_for_workers(url, process):
    async with aiohttp.ClientSession() as http, asyncio.timeout(START_SECONDS):
        while process.poll() is None:
            with suppress(aiohttp.ClientError):
                async with http.get(url + "/workers") as response:
                    workers = (await response.json())["workers"]
                if sum(worker["is_healthy"] for worker in workers) == WORKERS:
                    return
            await asyncio.sleep(0.2)
    raise SettingsError(f"{process.args[0]} ended with status {process.returncode}")


def processor_ticks():
    """Idle ones, and all."""
    ticks = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[3] + ticks[4], sum(ticks)


@asynccontextmanager
async def start(name, folder, restart):
    command, named = PEERS.get(name, ((), False))
    workers = restart(tcp_events=KV_AWARE in command)
    router = peer_router(folder, command, workers) if command else own_router(list(workers), name)
    async with router as url:
        before = processor_ticks()
        yield Endpoint(url, CONFIG.model, session_header=SESSION_HEADER if named else None)
        idle, total = (now - then for now, then in zip(processor_ticks(), before, strict=True))
    # With little idle time left, the figures are those of this machine and not of the routers.
    print(f"{name}: this machine's processors were {1 - idle / total:.0%} busy", file=sys.stderr)


def run(flags):
    names = options.names("--routers", flags.routers, (*OURS, *PEERS))
    sweep = Sweep(flags.trace, scale=SCALE, max_think=60 * SCALE, max_context=int(200_000 * SCALE))
    base = Cell(kind="measured", trace=flags.trace, profile=PROFILE.name, workers=WORKERS)
    cells, results = sweep.cells(base, flags.sessions, None, flags.seed), []
    with (
        tempfile.TemporaryDirectory() as scratch,
        worker_processes(WORKERS, write_tokenizer(Path(scratch)), CONFIG) as restart,
    ):

        async def each():
            for name in names:
                contender = Contender(name, partial(start, name, flags.peers, restart))
                await compare([contender], sweep, cells, flags.minutes * 60, results.append)

        run_until_signal(each())
    if results:
        present(Report(results), json=flags.json, html=flags.html)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routers", default="all", help=", ".join((*OURS, *PEERS)))
    parser.add_argument("--sessions", default="12,48", metavar="N,...")
    parser.add_argument("--seed", default="0", metavar="N,...")
    parser.add_argument("--trace", default=TRACE)
    parser.add_argument("--minutes", type=float, default=1.0, help="for each run")
    add_folder_flag(parser)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--html", type=Path, metavar="FILE")
    try:
        run(parser.parse_args())
    except SettingsError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
