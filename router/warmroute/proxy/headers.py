"""Which headers cross the router, and what it reads from them."""

import re
from random import getrandbits

from multidict import CIMultiDict, CIMultiDictProxy
from xxhash import xxh3_64_intdigest

from warmroute.fleet.client import RANK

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
SESSION_HEADERS = (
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


def passed_on(headers: Headers | CIMultiDict[str]) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    for name in _LOCAL.intersection(map(str.lower, headers)):
        del kept[name]
    return kept


def api_key(headers: Headers) -> str:
    scheme, _, key = headers.get("Authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")


def for_worker(headers: Headers, request_id: str, trusted: bool) -> CIMultiDict[str]:
    upstream = passed_on(headers)
    upstream["x-request-id"] = request_id
    # Anthropic's clients send their key in a header that vLLM does not read.
    if key := headers.get("x-api-key"):
        upstream.setdefault("Authorization", f"Bearer {key}")
    # The rank is always ours to choose, or the index would describe the wrong cache.
    upstream.popall(RANK, None)
    if not trusted:
        upstream.popall("X-Vllm-Priority", None)
    return upstream


def replace_key(upstream: CIMultiDict[str], worker_key: str | None) -> None:
    """A tenant's key is for the router alone."""
    upstream.popall("x-api-key", None)
    upstream.popall("Authorization", None)
    if worker_key:
        upstream["Authorization"] = f"Bearer {worker_key}"


def request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if _REQUEST_ID.fullmatch(given) else f"{getrandbits(128):032x}"


def session_hint(headers: Headers) -> int:
    """A hash of the client's name for its conversation, or 0 if it gives none."""
    for name in SESSION_HEADERS:
        if session := headers.get(name):
            return xxh3_64_intdigest(session.encode(errors="replace"))
    return 0
