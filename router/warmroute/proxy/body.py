"""Parses and checks request bodies, and edits whole top-level fields without touching the rest."""

import gc
import math
import re
import sys
from collections.abc import Mapping
from types import NoneType
from typing import Any

import msgspec

from warmroute.api import Api, Body
from warmroute.proxy.errors import ApiError

MAX_DEPTH = 128
_AT_ONCE = 10_000
_TOO_DEEP = f"the body is nested more than {MAX_DEPTH} levels deep"

_NAMES = {
    str: "a string",
    list: "an array",
    dict: "an object",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    NoneType: "null",
}
# Only what the router reads. The worker checks the rest, and its answer is passed on.
_OPTIONAL: dict[str, tuple[type, ...]] = {
    "model": (str,),
    "stream": (bool,),
    "stream_options": (dict,),
    "cache_salt": (str,),
    "tools": (list,),
    "chat_template_kwargs": (dict,),
    "previous_response_id": (str,),
    "prompt_cache_key": (str,),
    "kv_transfer_params": (dict,),
    "vllm_xargs": (dict,),
}
_PROMPT: dict[Api, tuple[str, tuple[type, ...]]] = {
    Api.CHAT: ("messages", (list,)),
    Api.MESSAGES: ("messages", (list,)),
    Api.RESPONSES: ("input", (str, list)),
    Api.COMPLETIONS: ("prompt", (str, list)),
}
_CONTENT = (str, list, NoneType)

# What JavaScript sends after cutting an emoji in two. The decoder calls it a truncated body.
_LONE_SURROGATE = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)

split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def parse_body(raw: bytes) -> Body:
    try:
        body = msgspec.json.decode(raw)
    except RecursionError:
        raise ApiError(400, _TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = "it has half of a surrogate pair" if _LONE_SURROGATE.search(raw) else error
        raise ApiError(400, f"the body is not valid JSON: {cause}") from None
    if not isinstance(body, dict):
        raise ApiError(400, f"the body must be a JSON object, not {_NAMES[type(body)]}")
    weigh(list(body.values()))
    check_fields(body)
    return body


def weigh(fields: list[Any]) -> int:
    """The bytes that these top-level fields take in memory. Refuses those nested too deeply."""
    level, size = fields, 0
    for _ in range(MAX_DEPTH):
        # In pieces, so that a thread doing this lets the event loop run.
        for start in range(0, len(level), _AT_ONCE):
            size += sum(map(sys.getsizeof, level[start : start + _AT_ONCE]))
        # Steps from each level's containers to their items, at the speed of C.
        if not (level := gc.get_referents(*level)):
            return size
    raise ApiError(400, _TOO_DEEP)


def check_fields(body: Body) -> None:
    for name, kinds in _OPTIONAL.items():
        if (value := body.get(name)) is not None:
            _expect(name, value, kinds)


def with_fields(raw: bytes, names: frozenset[str], fields: Mapping[str, Any]) -> bytes:
    """`raw`, a JSON object with these `names`, with top-level fields set, or removed by `UNSET`."""
    return b"".join(pieces_with_fields(raw, names, fields))


def pieces_with_fields(
    raw: bytes, names: frozenset[str], fields: Mapping[str, Any]
) -> list[memoryview]:
    if names and fields and names.isdisjoint(fields) and msgspec.UNSET not in fields.values():
        added = b"," + msgspec.json.encode(fields)[1:]
        return [memoryview(raw)[: raw.rindex(b"}")], memoryview(added)]
    merged = {**split_fields(raw), **fields}
    kept = {name: value for name, value in merged.items() if value is not msgspec.UNSET}
    return [memoryview(msgspec.json.encode(kept))]


def check_prompt(body: Body, api: Api, max_messages: float = math.inf, known: int = 0) -> None:
    """The first `known` messages have been checked before."""
    name, kinds = _PROMPT[api]
    if (prompt := body.get(name)) is None:
        if api is Api.COMPLETIONS and "prompt_embeds" in body:
            return
        raise ApiError(400, f"`{name}` is required", name)
    _expect(name, prompt, kinds)
    if api is not Api.COMPLETIONS and type(prompt) is list and len(prompt) > max_messages:
        raise ApiError(400, f"`{name}` has more than {max_messages} items (max_messages)", name)
    if name == "messages":
        if not prompt:
            raise ApiError(400, "`messages` must not be empty", name)
        for at, message in enumerate(prompt[known:], known):
            if not (
                type(message) is dict
                and type(message.get("role")) is str
                and type(message.get("content")) in _CONTENT
            ):
                _expect(f"messages[{at}]", message, (dict,))
                _expect(f"messages[{at}].role", message.get("role"), (str,))
                _expect(f"messages[{at}].content", message["content"], (str, list))


def _expect(name: str, value: Any, kinds: tuple[type, ...]) -> None:
    if type(value) not in kinds:
        wanted = " or ".join(_NAMES[kind] for kind in kinds)
        raise ApiError(400, f"`{name}` must be {wanted}, not {_NAMES[type(value)]}", name)
