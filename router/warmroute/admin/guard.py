"""Who may use the admin port."""

import hmac
from collections.abc import Container

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from warmroute.settings import is_loopback


def guard(token: str | None, public: Container[str]) -> Middleware:
    """The `public` paths need no token: a browser cannot send one until it has the page."""
    expected = f"Bearer {token}".encode()

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != request.host:
            return _refusal(403, "pages from other origins may not use the admin port")
        if token:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not (hmac.compare_digest(given, expected) or request.path in public):
                return _refusal(401, "send the admin token as `Authorization: Bearer TOKEN`")
        elif not is_loopback(_host(request)):
            # A page can point its own name at 127.0.0.1, and would then pass as our origin.
            return _refusal(403, "without admin_token, use localhost or 127.0.0.1 as the host")
        return await handler(request)

    return check


def _host(request: web.Request) -> str:
    host = request.host
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
