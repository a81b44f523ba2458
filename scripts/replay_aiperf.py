"""Has aiperf replay the start of a Mooncake trace through the router, on simulated workers.

Exits with 1 unless every request succeeds.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from scripts.peer_setup import add_folder_flag, install, worker_processes
from tests.support.vllm import MODEL
from warmroute_bench.live.router import own_router
from warmroute_bench.worker import WorkerConfig

WORKERS = 4
CONFIG = WorkerConfig()
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
FLAGS = (
    *(f"--model={CONFIG.model}", f"--tokenizer={MODEL}", "--endpoint-type=chat", "--streaming"),
    *("--custom-dataset-type=mooncake_trace", "--fixed-schedule", "--use-server-token-count"),
    *("--no-gpu-telemetry", "--no-server-metrics", "--ui-type=none", "--workers-max=1"),
)


async def replay(aiperf, workers, trace, artifacts):
    async with own_router(workers, "warmroute") as url:
        places = f"--url={url}", f"--input-file={trace}", f"--artifact-dir={artifacts}"
        process = await asyncio.create_subprocess_exec(
            aiperf, "profile", *FLAGS, *places, env=os.environ | OFFLINE
        )
        if status := await process.wait():
            sys.exit(f"aiperf ended with status {status}")
    return json.loads((artifacts / "profile_export_aiperf.json").read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=300)
    add_folder_flag(parser)
    flags = parser.parse_args()
    lines = flags.trace.read_text(encoding="utf-8-sig").splitlines()[: flags.requests]
    aiperf = install(flags.peers, "aiperf")
    # The workers use the tokenizer with which aiperf writes its prompts, so that lengths agree.
    tokenizer = Path(snapshot_download(MODEL, allow_patterns=["tokenizer*"]))
    with (
        tempfile.TemporaryDirectory() as scratch,
        worker_processes(WORKERS, tokenizer, CONFIG) as restart,
    ):
        (trace := Path(scratch, "trace.jsonl")).write_text("\n".join(lines))
        summary = asyncio.run(replay(aiperf, list(restart()), trace, Path(scratch, "artifacts")))
    succeeded = int(summary["request_count"]["avg"])
    print(f"{succeeded} of {len(lines)} requests succeeded. Errors: {summary['error_summary']}")
    sys.exit(succeeded < len(lines))


if __name__ == "__main__":
    main()
