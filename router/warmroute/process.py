"""What a long-running command needs of its process: logs, file limits, signals and the loop."""

import asyncio
import gc
import logging
import resource
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop

from warmroute.telemetry.logs import JsonFormatter, TextFormatter

# macOS reports no hard limit but refuses more than this.
_FILES_IF_UNLIMITED = 10_240
# A parsed agent request has thousands of objects, and most are gone again by the next turn.
_YOUNG_OBJECTS = 20_000
# Few of the first, so that the middle generation stays quick to walk.
_YOUNG_COLLECTIONS, _MIDDLE_COLLECTIONS = 2, 50


def set_up_logging(level: str, style: str = "text", **fields: object) -> None:
    """`fields` go on every line."""

    def mark(record: logging.LogRecord) -> bool:
        record.fields = getattr(record, "fields", {}) | fields
        return True

    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(mark)
    handler.setFormatter(JsonFormatter() if style == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("warmroute").setLevel(level.upper())
    # One line for each batch that a collector missed, not one for each try.
    logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)


def settle_heap() -> None:
    """Call once started. A full collection stops every stream while it walks the heap."""
    gc.collect()
    # Modules and tokenizers stay for good, so they need never be walked again.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, _YOUNG_COLLECTIONS, _MIDDLE_COLLECTIONS)


def run_until_signal(main: Coroutine[Any, Any, None]) -> None:
    """SIGINT or SIGTERM cancels `main`, which cleans up. A second signal cuts that short."""
    # Each stream takes two sockets, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _FILES_IF_UNLIMITED) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

    async def supervise() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(supervise())
