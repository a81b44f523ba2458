"""The text that a request carries, found without knowing its API or trusting its shape."""

from contextlib import suppress
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from warmroute.api import Body
from warmroute.prompt.conversation import BILLING_HEADER

# Ids, statuses and cache_control markers are left out: clients change them between turns.
NESTING_KEYS = frozenset(
    {"role", "content", "text", "refusal", "name", "tool_calls", "function", "output"}
    | {"thinking", "reasoning", "reasoning_content", "summary", "description"}
)
JSON_KEYS = frozenset({"arguments", "input", "parameters", "input_schema", "tools"})
MEDIA_KEYS = frozenset(
    {"source", "image_url", "video_url", "audio_url", "input_audio", "file", "file_data", "file_id"}
)


def turns(body: Body) -> list[Any]:
    """The conversation's messages or input items."""
    found = body.get("messages") or body.get("input") or []
    return found if isinstance(found, list) else [{"role": "user", "content": found}]


def texts(value: Any) -> list[str]:
    """The strings in a message, part or tool, in order. Media is reduced to a hash."""
    found: list[str] = []
    with suppress(RecursionError, UnicodeEncodeError):  # What came before is still a prefix.
        _collect(value, found)
    return found


def _collect(value: Any, found: list[str]) -> None:
    if isinstance(value, str):
        if value.startswith(BILLING_HEADER):
            value = value.partition("\n")[2]
        if value:
            found.append(value)
    elif isinstance(value, list):
        for item in value:
            _collect(item, found)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in NESTING_KEYS:
                _collect(item, found)
            elif key in JSON_KEYS:
                found.append(item if isinstance(item, str) else msgspec.json.encode(item).decode())
            elif key in MEDIA_KEYS:
                found.append(xxh3_64_hexdigest(msgspec.json.encode(item)))
    elif isinstance(value, int):
        found.append(str(value))  # A token id.


def as_bytes(strings: list[str]) -> bytes:
    return "\n".join(strings).encode(errors="replace")
