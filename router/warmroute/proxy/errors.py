"""Errors in the shape that the calling API's clients parse."""

import math

import msgspec
from aiohttp import web

from warmroute.api import Api, Body

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, retry_seconds: float = 1
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.retry_seconds = retry_seconds

    def body(self, anthropic: bool) -> Body:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        error = {"type": _TYPES.get(self.status, usual), "message": str(self)}
        if anthropic:
            return {"type": "error", "error": error}
        return {"error": {**error, "param": self.param, "code": self.status}}

    def response(self, path: str) -> web.Response:
        return web.Response(
            status=self.status,
            body=msgspec.json.encode(self.body(_is_anthropic(path))),
            content_type="application/json",
            headers={"Retry-After": str(math.ceil(self.retry_seconds))}
            if self.status in (429, 503)
            else None,
        )

    def event(self, api: Api) -> bytes:
        """The last event of a broken stream. The official clients raise on it."""
        body = self.body(api is Api.MESSAGES)
        if api is Api.RESPONSES:
            body |= {"type": "error", "code": "server_error", "message": str(self), "param": None}
        name = b"event: error\n" if "type" in body else b""
        return b"%sdata: %s\n\n" % (name, msgspec.json.encode(body))


class _Detail(msgspec.Struct):
    message: str


class _Failure(msgspec.Struct):
    type: str | None = None
    error: _Detail | str | None = None


def in_api_shape(path: str, status: int, body: bytes) -> bytes:
    """A worker's error as it is, unless it has another shape than the API's own.

    vLLM answers some /v1/messages errors as OpenAI would, and a wrong key with a bare string.
    """
    anthropic = _is_anthropic(path)
    try:
        failure = msgspec.json.decode(body, type=_Failure)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        failure = _Failure()
    if isinstance(failure.error, _Detail):
        if failure.type == "error" or not anthropic:
            return body
        message = failure.error.message
    else:
        message = failure.error or body[:1000].decode(errors="replace") or f"status {status}"
    return msgspec.json.encode(ApiError(status, message).body(anthropic))


def _is_anthropic(path: str) -> bool:
    return path.startswith(Api.MESSAGES.path)
