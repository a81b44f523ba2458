"""Who sent a request: its tenant, its harness, and the client's own name for the conversation."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import msgspec

from warmroute.proxy.headers import SESSION_HEADERS

_NAME_CHARS = 256
# A name in the body could be megabytes long. No more than this of it is read.
_HINT_CHARS = 8192
_PARENT = ("x-parent-session-id", "x-dynamo-parent-session-id")
_CLIENTS = {
    "claude-c(?:li|ode)": "Claude Code",
    "codex": "Codex",
    "opencode": "OpenCode",
    "pi(?:-coding-agent|-ai)?": "Pi",
    "kilo-?code": "Kilo Code",
    "roo-?code": "Roo Code",
    "cline": "Cline",
    "aider": "Aider",
    "cursor": "Cursor",
    "qwen-?code": "Qwen Code",
    "openhands": "OpenHands",
    "(?:async)?openai": "OpenAI SDK",
    "(?:async)?anthropic": "Anthropic SDK",
}


class Identity(msgspec.Struct, gc=False):
    # Equal only for requests with the same API key, salt, name and agent.
    key: int
    # The API key and the salt alone.
    tenant: int
    client: str
    name: str = ""
    # Whether the name is of one conversation. A cache key may be shared by many.
    exclusive: bool = False
    parent: int = 0
    # The client says that this request is no turn of its conversation.
    aside: bool = False


def identify(
    headers: Mapping[str, str], salt: str | None, hints: Mapping[str, Any], keyed: bool = True
) -> Identity:
    """`headers` ignores case. `hints` has the body's `metadata` and `prompt_cache_key`, if any.

    Unless `keyed`, the salt alone says who asks: a tenant's keys are all one to it.
    """
    get = headers.get
    tenant = _key(get("authorization", ""), get("x-api-key", ""), salt) if keyed else _key(salt)
    name = next(filter(None, map(get, SESSION_HEADERS)), "")
    exclusive = bool(name)
    if hints and not name:
        exclusive = bool(name := _session_in(hints.get("metadata")))
        name = name or (hints.get("prompt_cache_key") or "")[:_HINT_CHARS]
    name = name or get("x-llm-d-inference-fairness-id", "")
    agent = get("x-claude-code-agent-id", "")
    parent = 0
    if agent:
        parent = _key(tenant, name, get("x-claude-code-parent-agent-id", ""))
    elif above := next(filter(None, map(get, _PARENT)), ""):
        parent = _key(tenant, above, "")
    if "x-claude-code-session-id" in headers:
        client = "Claude Code"
    elif "x-opencode-session" in headers:
        client = "OpenCode"
    else:
        client = _client(get("user-agent", "")[:_NAME_CHARS])
    return Identity(
        _key(tenant, name, agent) if name or agent else tenant,
        tenant,
        client,
        _shown(f"{name} / {agent}" if agent else name),
        exclusive,
        parent,
        get("x-claude-code-request-class", "main") not in ("main", "subagent"),
    )


def _key(*parts: object) -> int:
    # It is shown as a conversation's id, so it must not give the API key away.
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest())


def _session_in(metadata: Any) -> str:
    """Claude Code's `user_id` is a JSON object in a string, or ends in `_session_ID`."""
    user = metadata.get("user_id") if isinstance(metadata, dict) else None
    if not isinstance(user, str):
        return ""
    user = user[:_HINT_CHARS]
    with suppress(msgspec.DecodeError, RecursionError):
        return str(msgspec.json.decode(user, type=dict[str, Any]).get("session_id") or "")
    return user.partition("_session_")[2]


@lru_cache(256)
def _client(user_agent: str) -> str:
    for pattern, client in _CLIENTS.items():
        if re.search(rf"(?<![a-z]){pattern}(?![a-z])", user_agent, re.I):
            return client
    return _shown(user_agent.partition("/")[0][:48]).strip() or "unknown"


def _shown(text: str) -> str:
    """Headers may hold bytes that are not UTF-8."""
    return text[:_NAME_CHARS].encode(errors="replace").decode()
