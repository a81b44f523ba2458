"""What this machine's processor can do for the CPU build of vLLM."""

import platform
from pathlib import Path


def features() -> set[str]:
    """Return the processor's feature flags, as Linux names them."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return set(next(line for line in lines if line.startswith("flags")).split())


def why_unsupported() -> str | None:
    """Return the reason this machine cannot run the CPU build, or None if it can."""
    system, machine = platform.system(), platform.machine()
    if (system, machine) != ("Linux", "x86_64"):
        return f"the CPU build of vLLM needs x86-64 Linux, and this is {machine} {system}"
    if "avx2" not in features():
        return "the CPU build of vLLM needs AVX2, which this processor lacks"
    return None
