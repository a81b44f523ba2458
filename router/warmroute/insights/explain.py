"""`warmroute explain`: the diagnosis of two saved requests, with no router or worker."""

import json
import textwrap
from pathlib import Path

import msgspec

from warmroute.api import Api, Body
from warmroute.insights.causes import ADVICE, Cause, Finding
from warmroute.insights.diagnosis import diagnose
from warmroute.insights.history import Alignment
from warmroute.insights.outline import outline
from warmroute.prompt.dialect import api_of, objects, only_chat
from warmroute.prompt.encoder import MALFORMED, Encoder
from warmroute.prompt.errors import TokenizerError, Unsupported
from warmroute.prompt.keys import shared_tokens
from warmroute.prompt.prompt import Prompt
from warmroute.prompt.text import MEDIA_KEYS, texts, turns
from warmroute.proxy.body import check_prompt, parse_body
from warmroute.proxy.errors import ApiError
from warmroute.settings import SettingsError


def explain(
    paths: tuple[Path, Path], tokenizer: str, api: Api | None, template: Path | None
) -> Body:
    """Raises `SettingsError` for input that it cannot use."""
    bodies = [_read_body(path) for path in paths]
    apis = [api or api_of(body) for body in bodies]
    if set(apis) == {Api.CHAT, Api.MESSAGES} and not any(map(only_chat, bodies)):
        apis = [Api.MESSAGES] * 2
    for each_api, body in zip(apis, bodies, strict=True):
        _name_media(turns(body), "input_text" if each_api is Api.RESPONSES else "text")
    encoder = _load(tokenizer, template)
    old, new = (_encode(encoder, *each) for each in zip(apis, bodies, paths, strict=True))
    if field := next((f for f in ("model", "cache_salt") if _differs(f, *bodies)), None):
        finding, first = Finding(Cause.MODEL, field, f"the {field} changed"), 0
    else:
        first = shared_tokens(old.packed, new.packed)
        aligned = Alignment(*map(outline, apis, bodies))
        finding = diagnose(aligned, old.token_count - first, encoder)
    broke = finding.cause is not Cause.NONE
    return {
        "cause": finding.cause,
        "first_changed_token": first if broke else None,
        "tokens_lost": old.token_count - first if broke else 0,
        "advice": ADVICE[finding.cause],
        "where": finding.where or None,
        "detail": finding.detail or None,
        "tokens_before": old.token_count,
        "tokens_after": new.token_count,
    }


def describe(result: Body) -> str:
    before, after = result["tokens_before"], result["tokens_after"]
    if result["cause"] is Cause.NONE:
        return (
            f"No cache break: the second request ({after:,} tokens) reuses the first ({before:,})."
        )
    # Tool names come from the file, and must not steer the terminal.
    detail = "".join(c if c.isprintable() else "?" for c in result["detail"])
    place = f", in {result['where']}" if result["where"] else ""
    return (
        f"Cache break: {result['cause']} ({detail})\n"
        f"First changed token: {result['first_changed_token']:,}{place}\n"
        f"Tokens lost: {result['tokens_lost']:,} of {before:,}\n\n"
        + textwrap.fill(result["advice"], 80)
    )


def _name_media(items: object, kind: str) -> None:
    """Only a worker can count an image's tokens, so a few that stand for its content replace it."""
    for item in objects(items):
        if not MEDIA_KEYS.isdisjoint(item):
            text = f"[media {' '.join(texts(item))}]"
            item.clear()
            item.update(type=kind, text=text)
        _name_media(item.get("content") or item.get("output"), kind)


def _differs(field: str, before: Body, after: Body) -> bool:
    old, new = before.get(field), after.get(field)
    # A request without a model means the one that is served.
    return old != new and (field != "model" or bool(old and new))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None


def _read_body(path: Path) -> Body:
    try:
        # Unlike msgspec, `json` reads a BOM and the UTF-16 that PowerShell writes.
        return parse_body(msgspec.json.encode(json.loads(_read(path))))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid JSON: {error}") from None
    except ApiError as error:
        raise SettingsError(f"{path}: {error}") from None


def _load(tokenizer: str, template: Path | None) -> Encoder:
    try:
        flags = {"chat_template": template.read_text("utf-8-sig")} if template else {}
        return Encoder.load(tokenizer, {"manifest": {"flags": flags}})
    except (OSError, UnicodeDecodeError) as error:
        raise SettingsError(f"cannot read {template}: {error}") from None
    except TokenizerError as error:
        raise SettingsError(str(error)) from None


def _encode(encoder: Encoder, api: Api, body: Body, path: Path) -> Prompt:
    try:
        check_prompt(body, api)
        outline(api, body)
        return encoder.encode(api, body)
    except (ApiError, Unsupported, *MALFORMED) as error:
        raise SettingsError(f"{path} cannot be tokenized as a {api} request: {error}") from None
