"""What every request on the main port passes first: its id, its key and the limits."""

import time

from aiohttp import web
from aiohttp.typedefs import Handler

from warmroute.proxy import headers
from warmroute.proxy.errors import ApiError
from warmroute.proxy.tally import Tally
from warmroute.settings import Settings
from warmroute.tenants import OverLimit, Tenant, Tenants

REQUEST_ID = web.RequestKey("request_id", str)
TENANT = web.RequestKey("tenant", Tenant)

PROBES = ("/health", "/ready")


class Front:
    def __init__(self, settings: Settings, tenants: Tenants, tally: Tally) -> None:
        self._max_requests = settings.max_requests
        self._tenants = tenants
        self._tally = tally
        self._requests = 0

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[REQUEST_ID] = headers.request_id(request.headers)
        self._requests += 1
        try:
            if request.path in PROBES:
                return await handler(request)
            if self._requests > self._max_requests:
                raise ApiError(503, f"{self._max_requests} requests are in flight (max_requests)")
            if not self._tenants.by_name:
                return await handler(request)
            request[TENANT] = tenant = self._authenticate(request)
            with tenant.request(time.monotonic()):
                return await handler(request)
        except ApiError as error:
            refusal = error
        except OverLimit as error:
            refusal = ApiError(429, str(error), retry_seconds=error.retry_seconds)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            refusal = ApiError(error.status, f"{request.method} {request.path[:200]} is not served")
        finally:
            self._requests -= 1
        self._tally.refused[refusal.status] += 1
        response = refusal.response(request.path)
        response.headers["x-request-id"] = request[REQUEST_ID]
        return response

    def _authenticate(self, request: web.Request) -> Tenant:
        if not (key := headers.api_key(request.headers)):
            raise ApiError(401, "send an API key, as `Authorization: Bearer KEY` or `x-api-key`")
        if (tenant := self._tenants.owner(key)) is None:
            raise ApiError(401, "the API key is not valid")
        return tenant
