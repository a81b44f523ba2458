"""Compares warmroute with the real smg and vllm-router, on the same simulated workers.

Every router and worker is a process of its own, on loopback. It needs Linux.
"""

import argparse
import json
import sys
import tempfile
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp

from scripts.peer_setup import add_folder_flag, install, worker_processes
from warmroute.process import run_until_signal
from warmroute.settings import SettingsError
from warmroute_bench import options
from warmroute_bench.live.contenders import Contender, compare
from warmroute_bench.live.endpoint import Endpoint
from warmroute_bench.live.router import own_router
from warmroute_bench.overhead.programs import KV_AWARE, KV_LOOKUPS, run_peer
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
CONFIG = WorkerConfig(profile=PROFILE, capacity_tokens=int(PROFILE.capacity_tokens * SCALE))
SESSION_HEADER = "x-session-id"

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
    "smg": (("smg", "--policy=cache_aware"), False),
    "smg-sticky": (
        (
            "smg",
            "--policy=cache_aware",
            "--sticky-sessions",
            "--routing-key-headers",
            SESSION_HEADER,
        ),
        True,
    ),
    # At its default threshold of 64, a shared system prompt draws everyone to one worker.
    "vllm-router": (("vllm-router", "--policy=cache_aware", "--balance-abs-threshold=4"), False),
    "vllm-router-kv": (("vllm-router", KV_AWARE), False),
    "vllm-router-affinity": (
        ("vllm-router", KV_AWARE, "--kv-aware-session-affinity-ttl-secs=600"),
        True,
    ),
    "vllm-router-programs": (
        (
            *("vllm-router", "--policy=consistent_hash", "--enable-program-scheduling"),
            f"--program-scheduling-config-json={json.dumps(PROGRAMS)}",
        ),
        True,
    ),
}
OURS = "warmroute", "round-robin"


@asynccontextmanager
async def peer_router(folder, command, workers):
    name, *flags = command
    async with run_peer(name, install(folder, name), flags, workers, CONFIG) as running:
        yield running.url
        if KV_AWARE in flags:
            async with aiohttp.request("GET", running.admin_url + "/metrics") as response:
                lines = (await response.text()).splitlines()
            # Without hits it has placed by load alone. With affinity, it looks up only first turns.
            print(*(line for line in lines if line.startswith(KV_LOOKUPS)), file=sys.stderr)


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
