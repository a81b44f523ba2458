"""What went wrong, counted on any thread and collected on the scheduler's."""

import threading
from collections import Counter

DESCRIPTIONS = {
    "errors": "Calls to the store that failed or timed out, and commands that it refused.",
    "corrupt_blocks": "Blocks deleted from the store for a wrong size or checksum.",
    "dropped_blocks": "Blocks not written because the store was down, full or too slow.",
    "retention_refused_blocks": "Marked blocks treated as unmarked because the quota was full.",
    "retention_invalid": "Requests whose warmroute_retain field was malformed and ignored.",
}


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, name: str, amount: int = 1) -> None:
        if amount:
            with self._lock:
                self._counts[name] += amount

    def take(self) -> Counter[str]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts
