"""The insights' records as JSON."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from warmroute.api import Body
from warmroute.index.urls import REDIS_ERRORS
from warmroute.insights.accounting import Tokens
from warmroute.insights.causes import ADVICE, SHARING_ADVICE, Cause
from warmroute.insights.placement import REASONS
from warmroute.insights.recorder import Recorder
from warmroute.insights.records import SUMMED, About, Row, Totals, Turn, summed, totals_of
from warmroute.insights.store import STEP_SECONDS

LONG_TOKENS = 128_000
_LEAST_BARS, _MOST_BARS = 12, 60
_ROWS_AT_ONCE = 64
_CAUSES = [(cause, f"n:{cause}", f"lost:{cause}") for cause in Cause]

A = TypeVar("A")
B = TypeVar("B")


class _Refusal(Exception):
    """A status and a message."""


class InsightsApi:
    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/insights", self._serve(_overview)),
            web.get("/api/breaks", self._serve(_breaks)),
            web.get("/api/conversations", self._serve(_conversations)),
            web.get("/api/conversations/{id}", self._serve(_conversation)),
        ]

    def _serve(self, read: Callable[[Recorder, web.Request], Awaitable[Body]]) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            try:
                if self._recorder is None:
                    raise _Refusal(404, "insights are off: the `insights` setting is false")
                await self._recorder.catch_up()
                status, body = 200, await read(self._recorder, request)
            except _Refusal as refusal:
                status, body = refusal.args[0], {"error": refusal.args[1]}
            except REDIS_ERRORS:
                status, body = 503, {"error": "Redis, which holds the insights, does not answer"}
            return web.Response(
                body=msgspec.json.encode(body), status=status, content_type="application/json"
            )

        return handler


async def _overview(recorder: Recorder, _: web.Request) -> Body:
    clients, steps = await recorder.store.clients(), await recorder.store.timeline()
    named = {client: totals_of(row) for client, row in clients.items()}
    return {
        "hours": recorder.store.limits.seconds // 3600,
        "tariff": asdict(recorder.tariff),
        "totals": _totals(totals_of(summed(list(clients.values())))),
        "clients": [
            {"client": client, **_totals(totals)}
            for client, totals in sorted(named.items(), key=lambda item: -item[1]["turns"])
        ],
        "timeline": _timeline(steps, int(time.time())),
        "sharing_advice": SHARING_ADVICE,
        "replica": {**recorder.counts, "memory_bytes": recorder.tracker.threads.used_bytes},
    }


def _timeline(steps: dict[int, Row], now: int) -> Body:
    """Up to an hour by the minute, or finer while all traffic is in the last ten minutes."""
    age = now - min(steps, default=now)
    width = STEP_SECONDS if age < (_MOST_BARS - 1) * STEP_SECONDS else 60
    count = min(max(age // width + 2, _LEAST_BARS), _MOST_BARS)
    bars: dict[int, list[Row]] = {now // width - back: [] for back in reversed(range(count))}
    for start, row in steps.items():
        if start // width in bars:
            bars[start // width].append(row)
    listed = [{"time": at * width, **_counts(totals_of(summed(rows)))} for at, rows in bars.items()]
    return {"seconds": width, "bars": listed}


async def _breaks(recorder: Recorder, request: web.Request) -> Body:
    count = _number(request, "limit", 20, 1, recorder.store.limits.breaks_per_hour)
    return {
        "breaks": [
            {"conversation": _about(found.conversation), **_turn(found.turn)}
            for found in await recorder.store.breaks(count)
        ]
    }


async def _conversations(recorder: Recorder, request: web.Request) -> Body:
    order = request.query.get("order", "recent")
    if order not in ("recent", "lost"):
        raise _Refusal(400, "`order` must be recent or lost")
    total, page = await recorder.store.conversations(
        "lost" if order == "lost" else "recent",
        request.query.get("search", ""),
        _number(request, "offset", 0, 0, 1_000_000),
        _number(request, "limit", 50, 1, 500),
    )
    return {"total": total, "conversations": await _each(page, _summary)}


async def _conversation(recorder: Recorder, request: web.Request) -> Body:
    if not (found := await recorder.store.conversation(request.match_info["id"])):
        raise _Refusal(404, "no conversation has this id; its record may have expired")
    about, totals, turns = found
    first = int(totals["turns"]) - len(turns) + 1
    return _summary(about, totals) | {"history": await _each(enumerate(turns, first), _numbered)}


async def _each(rows: Iterable[tuple[A, B]], describe: Callable[[A, B], Body]) -> list[msgspec.Raw]:
    """As JSON, letting other requests in now and then."""
    described = []
    for row in rows:
        described.append(msgspec.Raw(msgspec.json.encode(describe(*row))))
        if len(described) % _ROWS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return described


def _summary(about: About, totals: Totals) -> Body:
    return _about(about) | _totals(totals)


def _numbered(number: int, turn: Turn) -> Body:
    return {"turn": number, **_turn(turn)}


def _number(request: web.Request, name: str, default: int, least: int, most: int) -> int:
    text = request.query.get(name, str(default))
    if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise _Refusal(400, f"`{name}` must be a whole number from {least} to {most}")
    return int(text)


def _about(about: About) -> Body:
    return msgspec.structs.asdict(about) | {"long": about.prompt_tokens > LONG_TOKENS}


def _counts(totals: Totals) -> Body:
    return {
        "turns": totals.get("turns", 0),
        "breaks": totals.get("breaks", 0),
        "tokens": {name: totals.get(name, 0) for name in Tokens._fields},
    }


def _totals(totals: Totals) -> Body:
    counts = _counts(totals)
    tokens, turns = Tokens(**counts["tokens"]), counts["turns"]
    causes = [
        {**_cause(cause), "breaks": breaks, "tokens_lost": totals.get(lost, 0)}
        for cause, count, lost in _CAUSES
        if (breaks := totals.get(count))
    ]
    return counts | {
        "breaks_per_100_turns": 100 * counts["breaks"] / turns if turns else None,
        "uncached_share": 1 - tokens.cached / sum(tokens) if any(tokens) else None,
        "mean_ttft": totals.get("ttft", 0) / totals["timed"] if "timed" in totals else None,
        **{name: totals.get(name, 0) for name in SUMMED},
        "causes": sorted(causes, key=lambda cause: -cause["tokens_lost"]),
    }


def _cause(cause: Cause) -> Body:
    return {"cause": cause, "side": cause.side, "advice": ADVICE[cause]}


def _turn(turn: Turn) -> Body:
    return msgspec.structs.asdict(turn) | {
        **_cause(turn.cause),
        "prompt_tokens": sum(turn.tokens),
        "tokens": turn.tokens._asdict(),
        "worker": turn.candidates[0].worker,
        "reason": REASONS[turn.reason],
        "candidates": [*map(msgspec.structs.asdict, turn.candidates)],
    }
