"""Which worker holds each stored response, and for whom. vLLM keeps them in its own memory."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from warmroute.tenants import Tenant

_MAX_RESPONSES = 200_000


class Holder(NamedTuple):
    worker_id: str
    tenant: str


class StoredResponses:
    def __init__(self) -> None:
        self.on_stored: Callable[[str, Holder], None] | None = None
        self._holders: OrderedDict[str, Holder] = OrderedDict()

    def note(self, response_id: str, holder: Holder) -> None:
        self._holders.setdefault(response_id, holder)
        if len(self._holders) > _MAX_RESPONSES:
            self._holders.popitem(last=False)

    def store(self, response_id: str, worker_id: str, tenant: Tenant | None) -> None:
        """For a response made through this router, of which the replicas are told."""
        self.note(response_id, holder := Holder(worker_id, tenant.name if tenant else ""))
        if self.on_stored:
            self.on_stored(response_id, holder)

    def worker_id(self, response_id: str, tenant: Tenant | None) -> str | None:
        """Another tenant's response is as unknown as one that was never made."""
        holder = self._holders.get(response_id)
        return (
            holder.worker_id
            if holder and holder.tenant == (tenant.name if tenant else "")
            else None
        )
