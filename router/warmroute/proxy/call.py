"""A checked request, ready for any worker."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web
from multidict import CIMultiDict

from warmroute.api import Api, Body
from warmroute.fleet.worker import Worker
from warmroute.proxy.body import pieces_with_fields
from warmroute.scheduling.request import Ticket
from warmroute.tenants import Tenant


@dataclass(slots=True)
class Call:
    request: web.Request
    # None for calls that are routed by load alone.
    api: Api | None
    path: str
    headers: CIMultiDict[str]
    raw: bytes
    # The body's top-level names. Its parsed form is not kept, since a stream can last minutes.
    names: frozenset[str]
    # The client's own `kv_transfer_params`, to which ours are added.
    transfer: Body
    tenant: Tenant | None
    arrived: float = field(default_factory=time.monotonic)
    # The top-level fields that may say which conversation it belongs to.
    hints: Body = field(default_factory=dict)
    # The id of the first response in its chain of `previous_response_id`, which may be its own.
    chain: str = ""
    # The client's own bytes, if an editor replaced `raw`.
    unedited: bytes | None = None
    # Top-level fields that the router sets, or removes with `msgspec.UNSET`.
    fields: Body = field(default_factory=dict)
    hide_usage: bool = False
    # Whether the worker may keep the response for follow-ups.
    stores: bool = False
    # Prefixes for the pool to keep, as (tokens, seconds).
    retain: list[tuple[int, int]] = field(default_factory=list)
    on_placed: Callable[[Worker, Ticket], None] | None = None

    @property
    def route(self) -> str:
        """The path without a response's id, so that it can label metrics."""
        made = self.request.match_info.get("id")
        return self.path.replace(f"responses/{made}", "responses/{id}") if made else self.path

    def body_for(self, worker: Worker, ticket: Ticket | None) -> list[memoryview]:
        ours: Body = {}
        if ticket and ticket.max_load_tokens is not None:
            ours["max_load_tokens"] = ticket.max_load_tokens
        if self.retain and worker.metrics.pool_kind == "warmroute":
            ours["warmroute_retain"] = self.retain
        fields = self.fields | {"kv_transfer_params": ours | self.transfer} if ours else self.fields
        return (
            pieces_with_fields(self.raw, self.names, fields) if fields else [memoryview(self.raw)]
        )
