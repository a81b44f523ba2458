"""Which headers cross the router, and what it reads from them."""

import re
import secrets

from multidict import CIMultiDict, CIMultiDictProxy
from xxhash import xxh3_64_intdigest

Headers = CIMultiDictProxy[str]

# These describe one connection or one encoding of the body, not the request.
_LOCAL = frozenset(
    {
        "accept-encoding",
        "connection",
        "content-encoding",
        "content-length",
        "date",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "server",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
_SESSION = (
    "x-nw-conversation-id",
    "x-claude-code-session-id",
    "x-session-affinity",
    "x-session-id",
    "x-opencode-session",
    "session-id",
    "session_id",
    "x-dynamo-session-id",
)
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


def passed_on(headers: Headers) -> CIMultiDict[str]:
    return CIMultiDict([item for item in headers.items() if item[0].lower() not in _LOCAL])


def for_worker(headers: Headers, request_id: str) -> CIMultiDict[str]:
    upstream = passed_on(headers)
    upstream["x-request-id"] = request_id
    # Anthropic's clients send their key in a header that vLLM does not read.
    if key := headers.get("x-api-key"):
        upstream.setdefault("Authorization", f"Bearer {key}")
    return upstream


def request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)


def session_hint(headers: Headers) -> int:
    """A hash of the client's name for its conversation, or 0 if it gives none."""
    for name in _SESSION:
        if session := headers.get(name):
            return xxh3_64_intdigest(session.encode(errors="replace"))
    return 0
