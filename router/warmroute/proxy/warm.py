"""`POST /v1/cache/warm`: computes a request's prompt so that the real request will hit."""

import asyncio
import time
from contextlib import ExitStack

import msgspec
from aiohttp import web

from warmroute.api import Api, Body
from warmroute.fleet.worker import Worker
from warmroute.prompt.dialect import api_of
from warmroute.proxy.answer import Answer
from warmroute.proxy.body import parse_body
from warmroute.proxy.dispatch import Dispatcher
from warmroute.proxy.errors import ApiError
from warmroute.proxy.intake import Intake
from warmroute.scheduling.request import Ticket

WARM_PATH = "/v1/cache/warm"
# The worker writes to the pool after its answer. This long without a block arriving, we give up.
_POOL_SILENCE_SECONDS = 5.0
_WARM_SECONDS = 300
# Replaced only where the client set them. None of them changes the prompt.
_ONE_TOKEN = {
    "stream": False,
    "stream_options": None,
    "max_completion_tokens": 1,
    "min_tokens": 0,
    "n": 1,
    "background": False,
}


class _Placement:
    """Where the prompt went, and which of its blocks the pool has yet to announce."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.block_size = 1
        self.predicted = 0
        # None if nothing will say.
        self.pooled: bool | None = False
        self.missing: set[int] = set()
        self._cleanup = cleanup

    def __call__(self, worker: Worker, ticket: Ticket) -> None:
        self.block_size, self.predicted = worker.target.cache.block_size, ticket.cached_tokens
        job, pool, follower = ticket.job, worker.target.pool, worker.follower
        self.missing = set()
        self.pooled = None
        if pool is None or job.adapter:
            self.pooled = False
        # vLLM's own tiers announce their writes only if they are told to.
        elif (
            follower
            and job.prompt.exact
            and (worker.metrics.pool_kind == "warmroute" or follower.counts["pool_stores"])
        ):
            keys, last = ticket.match.keys, (job.prompt.token_count - 1) // self.block_size
            self.pooled = True
            self.missing.update(keys[pool.depth(keys, time.monotonic()) : last])
            follower.awaited[id(self)] = self.missing
            self._cleanup.callback(follower.awaited.pop, id(self), None)

    async def stored(self) -> bool:
        left, since = len(self.missing), time.monotonic()
        while self.missing and time.monotonic() - since < _POOL_SILENCE_SECONDS:
            await asyncio.sleep(0.01)
            if len(self.missing) < left:
                left, since = len(self.missing), time.monotonic()
        return not self.missing


async def warm(intake: Intake, dispatcher: Dispatcher, request: web.Request) -> web.StreamResponse:
    raw = await intake.read(request)
    api = _api_of(request, raw)
    parsed = await intake.parse(request, api, raw)
    body = parsed.body
    fields = _for_one_token(api, body)
    call = intake.call(request, api, raw, body, parsed.memo)
    candidates = intake.candidates(body)
    await dispatcher.stored.prepare(call, body | fields, candidates)
    call.fields |= fields
    job = await intake.job(call, body | fields, parsed.memo, candidates)
    if job:
        # A mark also makes the pool write what the worker's own cache already had.
        call.retain.append((job.prompt.token_count, _WARM_SECONDS))
    with ExitStack() as cleanup:
        call.on_placed = placement = _Placement(cleanup)
        response = await dispatcher.send(call, job, candidates)
        assert isinstance(response, web.Response) and isinstance(response.body, bytes)
        answer = Answer(api)
        answer.read_whole(response.body)
        if response.status != 200 or answer.usage is None:
            return response
        tokens, cached, _ = answer.usage
        cached = placement.predicted if cached is None else cached
        # Only whole blocks are cached, and the last token is always computed again.
        written = max((tokens - 1) // placement.block_size * placement.block_size - cached, 0)
        pooled = placement.pooled and await placement.stored()
    response.body = msgspec.json.encode(
        {
            "object": "cache.warm",
            "prompt_tokens": tokens,
            "cached_tokens": cached,
            "written_tokens": written,
            "pooled": pooled,
        }
    )
    return response


def _api_of(request: web.Request, raw: bytes) -> Api:
    if name := request.query.get("api"):
        if name not in tuple(Api):
            raise ApiError(400, f"`api` must be one of {', '.join(Api)}", "api")
        return Api(name)
    return Api.MESSAGES if "anthropic-version" in request.headers else api_of(parse_body(raw))


def _for_one_token(api: Api, body: Body) -> Body:
    fields: Body = {name: value for name, value in _ONE_TOKEN.items() if name in body}
    if api is Api.RESPONSES:
        return fields | {"max_output_tokens": 1, "store": False}
    thinking = body.get("thinking")
    if api is Api.MESSAGES and isinstance(thinking, dict) and thinking.get("type") == "enabled":
        # A budget must be below `max_tokens`. Without one, the prompt is the same.
        fields["thinking"] = {"type": "adaptive"}
    return fields | {"max_tokens": 1}
