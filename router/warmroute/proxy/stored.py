"""Which worker holds each stored response, and for whom. vLLM keeps them in its own memory."""

import asyncio
from collections import OrderedDict
from typing import NamedTuple, Protocol

import msgspec

from warmroute.api import Api, Body
from warmroute.fleet.worker import Worker
from warmroute.proxy.call import Call
from warmroute.proxy.candidates import Candidates
from warmroute.proxy.errors import ApiError

_MAX_RESPONSES = 200_000
# A follow-up can overtake the news of its response. It waits this long for that.
_WAIT_SECONDS = 0.5
_PAUSE_SECONDS = 0.02


class Holder(NamedTuple):
    worker_id: str
    tenant: str
    chain: str


class Registry(Protocol):
    """Where replicas leave word for each other."""

    def register(self, response_id: str, holder: Holder) -> None: ...

    async def holder_of(self, response_id: str) -> Holder | None: ...


class StoredResponses:
    def __init__(self) -> None:
        self.registry: Registry | None = None
        self._holders: OrderedDict[str, Holder] = OrderedDict()

    def store(self, response_id: str, worker: Worker, call: Call) -> None:
        call.chain = call.chain or response_id
        self._holders[response_id] = holder = Holder(worker.id, _tenant_of(call), call.chain)
        if len(self._holders) > _MAX_RESPONSES:
            self._holders.popitem(last=False)
        if self.registry:
            self.registry.register(response_id, holder)

    async def pin(self, call: Call, response_id: str, candidates: Candidates) -> None:
        """Another tenant's response is as unknown as one that was never made."""
        holder = await self._find(response_id)
        for worker in candidates.fleet:
            if holder and holder[:2] == (worker.id, _tenant_of(call)):
                candidates.pin(worker)
                call.chain = holder.chain
                return
        # Without tenants there is nothing to guard, and a worker may know an id that we do not.
        if call.tenant or call.api is None:
            raise ApiError(404, f"Response with id '{response_id[:200]}' not found.", "response_id")

    async def prepare(self, call: Call, body: Body, candidates: Candidates) -> None:
        """A follow-up can go only to the worker that holds the response before it."""
        if call.api is not Api.RESPONSES:
            return
        call.stores = body.get("store") is not False
        if call.tenant and "request_id" in body:
            # vLLM takes this as the response's id, so it could overwrite another tenant's.
            call.fields["request_id"] = msgspec.UNSET
        if previous := body.get("previous_response_id"):
            await self.pin(call, previous, candidates)

    async def _find(self, response_id: str) -> Holder | None:
        if (holder := self._holders.get(response_id)) or self.registry is None:
            return holder
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                while not (holder := await self.registry.holder_of(response_id)):
                    await asyncio.sleep(_PAUSE_SECONDS)
        except TimeoutError:
            return None
        return holder


def _tenant_of(call: Call) -> str:
    return call.tenant.name if call.tenant else ""
