"""What runs against other projects' tools need: the tools, and simulated workers as processes.

As a command, it installs the tools that it is given.
"""

import argparse
import asyncio
import subprocess
import sys
import venv
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

from warmroute.process import run_until_signal
from warmroute_bench.worker import SimWorker
from warmroute_bench.worker.publisher import Endpoints

VERSIONS = {"smg": "1.13.0", "vllm-router": "0.1.17", "aiperf": "0.13.0"}


def add_folder_flag(parser):
    parser.add_argument(
        "--peers",
        type=Path,
        default=Path(".tools/peers"),
        metavar="FOLDER",
        help="where each tool is installed, in a virtual environment of its own",
    )


def install(folder, package):
    program = folder / package / "bin" / package
    if not program.exists():
        venv.create(folder / package, with_pip=True)
        pip = program.with_name("pip"), "install", "--quiet", f"{package}=={VERSIONS[package]}"
        subprocess.run(pip, check=True, stdout=sys.stderr)
    return program


@contextmanager
def worker_processes(count, tokenizer, config):
    """Gives a function that restarts them all, and returns their event sockets by URL."""
    context, pipes = get_context("spawn"), []

    def restart(tcp_events=False):
        for pipe in pipes:
            pipe.send(tcp_events)
        return dict(pipe.recv() for pipe in pipes)

    with ExitStack() as stack:
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(tokenizer, config, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            pipes.append(stack.enter_context(ours))
        yield restart


def _serve(tokenizer, config, pipe):
    """Starts afresh at each message, and ends with the pipe."""

    async def serve():
        async with SimWorker(tokenizer, config) as worker:
            with suppress(EOFError):
                while True:
                    worker.endpoints = Endpoints.choose(config, await asyncio.to_thread(pipe.recv))
                    await worker.restart()
                    pipe.send((worker.url, worker.endpoints))

    run_until_signal(serve())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Installs other projects' tools, pinned.")
    parser.add_argument("tools", nargs="+", choices=VERSIONS)
    add_folder_flag(parser)
    flags = parser.parse_args()
    for tool in flags.tools:
        install(flags.peers, tool)
