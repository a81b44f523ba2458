"""Kills, freezes and restarts workers, routers and Redis under load, and checks the outcome."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from tests.chaos.run import run_chaos
from warmroute_bench.worker import write_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=[1, 2, 3])
    parser.add_argument("--seconds", type=float, default=120, help="of faults, for each seed")
    options = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = write_tokenizer(Path(folder))
        for seed in options.seeds:
            report = asyncio.run(run_chaos(tokenizer, seed, options.seconds))
            print(f"seed {seed}\n  faults: {dict(report.faults)}")
            print(f"  requests: {dict(report.requests)}")
            print(f"  predictions: {report.checked} checked, {report.hits} of them cache hits")
            print(*(f"  {problem}" for problem in report.problems or ["no problems"]), sep="\n")
            sys.stdout.flush()
            failed |= bool(report.problems)
    sys.exit(failed)


if __name__ == "__main__":
    main()
