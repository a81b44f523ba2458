"""Measure the pool's read rate against valkey-benchmark's GET, on one server in one run.

Run as `make bench-pool`; docs/pool.md describes the method.
"""

import argparse
import csv
import io
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tests.support.pool import MIB, program, valkey
from warmroute_pool.blocks import PART_BYTES, Layout
from warmroute_pool.options import read_options
from warmroute_pool.pool import Block, Pool

BLOCK_BYTES = 8 * MIB  # 64 tokens of an 8B model.
PASSES = 4
TARGET = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=64, help="blocks in the prompt (default 64)")
    parser.add_argument("--threads", type=int, default=4, help="parallel readers (default 4)")
    parser.add_argument("--rounds", type=int, default=5, help="rounds to take the median of")
    args = parser.parse_args()
    if min(args.blocks, args.threads, args.rounds) < 1:
        parser.error("--blocks, --threads and --rounds must be at least 1")
    if not program("benchmark"):
        sys.exit("This needs valkey-benchmark or redis-benchmark on PATH.")

    total = args.blocks * BLOCK_BYTES
    memory = memoryview(bytearray(os.urandom(total)))
    blocks = [
        Block(b"%d" % start, memory[start : start + BLOCK_BYTES])
        for start in range(0, total, BLOCK_BYTES)
    ]
    rates: dict[str, list[float]] = {}
    with valkey(3 * total + 256 * MIB) as server:
        options = read_options({"url": server.url, "threads": args.threads, "timeout_seconds": 30})
        with closing(Pool(options, Layout("bench", BLOCK_BYTES))) as pool:
            for _ in range(args.rounds):
                for name, size in {"8 MiB": BLOCK_BYTES, "1 MiB": PART_BYTES}.items():
                    server.flush()
                    count = total // size
                    value = os.urandom(size)
                    for number in range(count):  # The keys that valkey-benchmark's -r asks for.
                        server.client.set(f"key:{number:012}", value)
                    rate = reference_rate(server.port, size, count, args.threads)
                    rates.setdefault(f"valkey-benchmark GET, {name}", []).append(rate)
                server.flush()
                saved = pool.save(blocks).result()
                rate = saved.moved_bytes / (saved.ended - saved.started)
                rates.setdefault("pool write, one thread", []).append(rate)
                rates.setdefault("pool read", []).append(read_rate(pool, blocks))
                with busy_interpreter():
                    rate = read_rate(pool, blocks)
                rates.setdefault("pool read, busy interpreter", []).append(rate)

    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, values in rates.items():
        spread = f"{min(values) / 1e9:.2f} to {max(values) / 1e9:.2f}"
        print(f"{name:32}{medians[name] / 1e9:5.2f} GB/s  ({spread})")
    reference = max(rate for name, rate in medians.items() if name.startswith("valkey"))
    share = medians["pool read"] / reference
    print(f"The pool reads at {share:.0%} of the faster reference; the target is {TARGET:.0%}.")
    sys.exit(share < TARGET)


def reference_rate(port: int, size: int, count: int, clients: int) -> float:
    flags = f"-h 127.0.0.1 -p {port} -t get -c {clients} -r {count} -n {PASSES * count} --csv"
    output = subprocess.check_output([program("benchmark"), *flags.split()], text=True)
    return float(next(csv.DictReader(io.StringIO(output)))["rps"]) * size


def read_rate(pool: Pool, blocks: list[Block]) -> float:
    started = time.monotonic()
    for _ in range(PASSES):
        if not pool.load(blocks).result().complete:
            sys.exit("A block did not load, so the figures would be wrong.")
    return PASSES * len(blocks) * BLOCK_BYTES / (time.monotonic() - started)


@contextmanager
def busy_interpreter() -> Iterator[None]:
    """Stands in for a vLLM scheduler that never rests: the worst case for the pool's threads."""
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


if __name__ == "__main__":
    main()
