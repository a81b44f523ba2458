"""CPU time and memory of a process and all that it started. Linux only."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


def family(pid: int) -> list[int]:
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            # The name, in brackets, may hold anything.
            children[int(stat.read_bytes().rpartition(b")")[2].split()[1])].append(stat.parent)
    members = [pid]
    for member in members:
        members += [int(folder.name) for folder in children[member]]
    return members


def command_line(pid: int) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]


def cpu_seconds(pids: list[int]) -> float:
    """User and system time to the nanosecond, with that of threads that have ended."""
    # The clock that clock_getcpuclockid(3) gives, which Python does not wrap.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def resident_bytes(pids: list[int]) -> int:
    pages = sum(int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) for pid in pids)
    return pages * os.sysconf("SC_PAGE_SIZE")
