"""Made-up records, for tests that need more of them than they could send."""

import time

from warmroute.insights.accounting import Tokens
from warmroute.insights.causes import Cause
from warmroute.insights.records import About, Candidate, Turn


def record(number, client="agent", lost=0, read=5000, when=None):
    when = when or time.time()
    tokens = Tokens(read=read, recomputed=lost, written=500)
    about = About(f"{number:016x}", f"task-{number}", client, "sim", None, "w", sum(tokens), when)
    finding = (
        (Cause.DATE, "system", "a date or time changed", read)
        if lost
        else (Cause.NONE, "", "", None)
    )
    amounts = (0.1, lost / 1e6, 0.002, 0.006, lost / 1e6)
    placed = "only", [Candidate("w", 0.1, read)]
    return about, Turn(when, "next", tokens, 20, True, 0.2, *finding, lost, 0, 0, *amounts, *placed)
