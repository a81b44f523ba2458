"""Starts two real vLLM workers on the CPU and runs `warmroute bench live` on them.

Ten conversations end at about 1,450 tokens each, and each worker's cache holds five and a half.
Arguments are passed on, and win over the ones here.
"""

import subprocess
import sys

from tests.support.vllm import vllm_workers

WORKLOAD = (
    "--conversations=10 --turns=5 --system-tokens=0 --opening-tokens=1200 --turn-tokens=40 "
    "--reply-tokens=8 --concurrency=1 --no-tools"
)


def main() -> int:
    with vllm_workers(2, blocks=250, block_size=32) as workers:
        urls = [f"--worker={worker.url}" for worker in workers]
        command = [sys.executable, "-m", "warmroute", "bench", "live", *urls, *WORKLOAD.split()]
        return subprocess.call([*command, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
