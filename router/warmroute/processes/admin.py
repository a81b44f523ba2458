"""The admin port of several processes. It asks each child, through that child's own socket."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import aiohttp
import msgspec
from aiohttp import web

from warmroute.admin import dashboard
from warmroute.admin.guard import guard
from warmroute.api import Body
from warmroute.processes.keeper import Keeper
from warmroute.processes.seat import FAMILIES_PATH
from warmroute.processes.totals import Reading, Totals, join_tokenizers, join_workers, summed
from warmroute.telemetry.prometheus import scrape_response
from warmroute.telemetry.series import Numbers

_ANSWER_SECONDS = 4.0
_AGREE_SECONDS = 5.0
_POLL_SECONDS = 0.02
_WORKERS = "/api/workers"
_INSIGHTS = "/api/insights"


class _Reply(NamedTuple):
    status: int
    body: bytes
    content_type: str

    @classmethod
    async def of(cls, response: aiohttp.ClientResponse) -> Self:
        return cls(response.status, await response.read(), response.content_type)

    def passed_on(self) -> web.Response:
        return web.Response(status=self.status, body=self.body, content_type=self.content_type)


class JointAdmin:
    def __init__(self, keepers: Sequence[Keeper], token: str | None) -> None:
        self._keepers = keepers
        self._token = token
        self._totals = Totals()
        # An older reading that came after a newer one would look like a restart.
        self._scraping = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._sessions = [
            aiohttp.ClientSession(
                "http://localhost",
                connector=aiohttp.UnixConnector(str(keeper.seat.admin_socket), force_close=True),
                headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
                timeout=aiohttp.ClientTimeout(),
            )
            for keeper in self._keepers
        ]
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(session.close() for session in self._sessions))

    def app(self) -> web.Application:
        app = web.Application(middlewares=[guard(self._token, dashboard.FILES)])
        app.add_routes(
            [
                *dashboard.routes(),
                web.get("/metrics", self._scrape),
                web.get(_WORKERS, self._workers),
                web.get("/api/tokenizers", self._tokenizers),
                web.route("*", _WORKERS + "{rest:.*}", self._order),
                web.get("/api/{rest:.*}", self._insights, allow_head=False),
            ]
        )
        return app

    async def _scrape(self, _: web.Request) -> web.Response:
        async with self._scraping:
            replies = await self._ask_all(FAMILIES_PATH)
            readings = {
                seat: msgspec.msgpack.decode(reply.body, type=Reading)
                for seat, reply in replies.items()
                if reply.status == 200
            }
            families = self._totals.add_up(readings)
        restarts = sum(keeper.restarts for keeper in self._keepers)
        ours = [
            Numbers("warmroute_processes", "Processes that answer", [(len(readings), {})], True),
            Numbers("warmroute_process_restarts", "Processes replaced", [(restarts, {})]),
        ]
        return await scrape_response([*families, *ours])

    async def _workers(self, _: web.Request) -> web.Response:
        return web.json_response(join_workers(_decoded(await self._ask_some(_WORKERS))))

    async def _tokenizers(self, request: web.Request) -> web.Response:
        return web.json_response(join_tokenizers(_decoded(await self._ask_some(request.path))))

    async def _insights(self, request: web.Request) -> web.Response:
        """The records are in Redis. Being asked for any makes a child write its latest."""
        replies = await self._ask_some(_INSIGHTS)
        reply = await self._forward(request, min(replies))
        if request.path == _INSIGHTS and reply.status == 200:
            counts = summed(answer["replica"] for answer in _decoded(replies))
            return web.json_response(msgspec.json.decode(reply.body) | {"replica": counts})
        return reply.passed_on()

    async def _order(self, request: web.Request) -> web.Response:
        """One child takes it and tells the others. The answer waits until all have obeyed."""
        reply = await self._forward(request, min(await self._ask_some(_WORKERS)))
        if reply.status != 200:
            return reply.passed_on()
        worker, loop = msgspec.json.decode(reply.body), asyncio.get_running_loop()
        wait, deadline = "wait" in request.query, loop.time() + _AGREE_SECONDS
        while True:
            answers = _decoded(await self._ask_some(_WORKERS))
            views = [[w for w in a["workers"] if w["url"] == worker["url"]] for a in answers]
            if wait and any(w["draining"] and w["in_flight"] for view in views for w in view):
                deadline = loop.time() + _AGREE_SECONDS
            elif len({_standing(view, wait) for view in views}) == 1:
                joined = join_workers(answers)["workers"]
                return web.json_response(
                    next((w for w in joined if w["id"] == worker["id"]), worker)
                )
            elif loop.time() > deadline:
                raise _unavailable("only some processes know; the rest will once Redis answers")
            await asyncio.sleep(_POLL_SECONDS)

    async def _forward(self, request: web.Request, seat: int) -> _Reply:
        body = await request.read() or None
        try:
            async with self._sessions[seat].request(
                request.method, request.rel_url, data=body
            ) as r:
                return await _Reply.of(r)
        except aiohttp.ClientError:
            raise _unavailable(f"process {seat} ended before it answered") from None

    async def _ask_some(self, path: str) -> dict[int, _Reply]:
        if replies := await self._ask_all(path):
            return replies
        raise _unavailable("no process answers")

    async def _ask_all(self, path: str) -> dict[int, _Reply]:
        """By seat, for those that answer."""
        replies = {}

        async def ask(seat: int) -> None:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS), self._sessions[seat].get(path) as r:
                    replies[seat] = await _Reply.of(r)

        await asyncio.gather(*(ask(k.seat.number) for k in self._keepers if k.serving))
        return dict(sorted(replies.items()))


def _standing(workers: Sequence[Body], all_of_them: bool) -> frozenset[tuple[str, bool]]:
    """Children finish a removal at different moments, which matters only to one who waits."""
    return frozenset((w["id"], w["draining"]) for w in workers if all_of_them or not w["draining"])


def _decoded(replies: dict[int, _Reply]) -> list[Body]:
    return [msgspec.json.decode(reply.body) for reply in replies.values() if reply.status == 200]


def _unavailable(reason: str) -> web.HTTPError:
    text = msgspec.json.encode({"error": reason}).decode()
    return web.HTTPServiceUnavailable(text=text, content_type="application/json")
