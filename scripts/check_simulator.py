"""Holds the simulator against real vLLM: fits a profile to a CPU worker, then predicts a live run.

It takes about eight minutes, and needs two cores with nothing else to do.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from rich import box
from rich.table import Table

from tests.support.vllm import vllm_workers
from warmroute_bench.report import read_results
from warmroute_bench.report.terminal import console

BLOCK_SIZE = 64
# The fit sends single prompts to an idle worker. These are conversations that queue and evict.
WORKLOAD = (
    "--trace=agents:harnesses=1,system_tokens=256,opening_tokens=350,turn_tokens=30,"
    "output_tokens=4,turns=12,think_seconds=5,delegate=0",
    *("--sessions=8", "--max-context=1600", "--max-think=15", "--policy=round-robin,warmroute"),
)
FIGURES = {
    "Hit rate, %": lambda result: 100 * (1 - result.recomputed_share),
    "Mean TTFT, s": lambda result: result.ttft_mean,
    "Turns": lambda result: result.turns_completed,
}


def bench(*arguments, into=None):
    command = [sys.executable, "-m", "warmroute", "bench", *arguments]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE if into else None).stdout
    if into:
        into.write_bytes(output)
        return read_results(into).results


def check(folder, minutes, seed):
    profile = folder / "profile.json"
    flags = *WORKLOAD, f"--minutes={minutes}", f"--seed={seed}", "--json"
    with vllm_workers(2, blocks=72, block_size=BLOCK_SIZE) as workers:
        urls = [f"--worker={worker.url}" for worker in workers]
        bench("fit", urls[0], f"--out={profile}", "--seconds=4")
        measured = bench("live", *urls, *flags, into=folder / "measured.json")
    fleet = f"--profile={profile}", "--workers=2", f"--block-size={BLOCK_SIZE}"
    simulated = bench("sim", *fleet, *flags, into=folder / "simulated.json")
    table = Table("Policy", "Figure", "Measured", "Simulated", "Error", box=box.SIMPLE)
    for real, model in zip(measured, simulated, strict=True):
        for name, figure in FIGURES.items():
            truth, guess = figure(real), figure(model)
            error = f"{guess - truth:+.1f} points" if "%" in name else f"{guess / truth - 1:+.0%}"
            table.add_row(real.policy, name, f"{truth:.3g}", f"{guess:.3g}", error)
    console().print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=2.5, help="for each policy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the profile and results")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        check(folder, flags.minutes, flags.seed)


if __name__ == "__main__":
    main()
