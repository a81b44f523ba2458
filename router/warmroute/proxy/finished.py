"""What the proxy knows when an attempt at a generation request has ended."""

from collections.abc import Callable

from msgspec import Struct

from warmroute.fleet.worker import Worker
from warmroute.proxy.call import Call
from warmroute.scheduling.request import Ticket, Usage


class Finished(Struct, frozen=True):
    """Times are from `time.monotonic`. `ticket.first_token_at` is set for streams."""

    call: Call
    worker: Worker
    ticket: Ticket
    # 499 if the client left.
    status: int
    usage: Usage | None
    ended: float


# Called on the request path, so it must only take note and return.
Observer = Callable[[Finished], None]
