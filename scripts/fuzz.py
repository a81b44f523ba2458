"""Feeds mutated input to the parsers of events, answers, bodies, metrics and replicas' news."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.properties.fuzz import fuzz, targets
from warmroute_bench.worker import write_tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=100_000, help="for each parser")
    options = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        for name, target in targets(write_tokenizer(Path(folder))).items():
            found = fuzz(*target, options.seed, options.rounds)
            print(f"{name}: {len(found)} kinds of failure in {options.rounds} rounds", flush=True)
            for kind, data in found.items():
                print(f"  {kind}\n    {data!r}")
            failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
