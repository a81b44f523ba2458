"""Errors in the shapes that vLLM gives them."""

from http import HTTPStatus

from warmroute.api import Api, Body

_OPENAI_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
_ANTHROPIC_TYPES = {400: "invalid_request_error", 404: "not_found_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status

    def body(self, path: str) -> Body:
        if path.startswith(Api.MESSAGES.path):
            kind = _ANTHROPIC_TYPES.get(self.status, "api_error")
            return {"type": "error", "error": {"type": kind, "message": str(self)}}
        kind = _OPENAI_TYPES.get(self.status) or HTTPStatus(self.status).phrase
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        }
