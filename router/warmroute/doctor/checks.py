"""Tries each feature that the router uses on one worker. It sends a few one-token requests."""

import asyncio
import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from enum import StrEnum

import msgspec
import zmq

from warmroute.api import Api, Body
from warmroute.fleet.client import Reply, WorkerClient, WorkerError
from warmroute.fleet.facts import Metrics, Models
from warmroute.index.follower import Batch
from warmroute.index.sockets import EventSockets, EventSource
from warmroute.prompt.encoder import Encoder
from warmroute.prompt.errors import TokenizerError, Unsupported
from warmroute.prompt.keys import pack_tokens
from warmroute.proxy.answer import Answer

EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events":true,"""
    """"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'"""
)
_GENERATION_SECONDS = 120.0
_EVENT_SECONDS = 2.0
_EVENT_TRIES = 3
_TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


class Verdict(StrEnum):
    OK = "ok"
    NOTE = "note"
    MISSING = "missing"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    text: str
    flag: str | None = None


class Examination:
    def __init__(self, client: WorkerClient, sockets: EventSockets, tokenizer: str | None) -> None:
        self.models: Models | None = None
        self.metrics = Metrics()
        self.fingerprint: Body | None = None
        self.sources: list[EventSource] = []
        self._client = client
        self._sockets = sockets
        self._tokenizer = tokenizer

    async def findings(self) -> AsyncIterator[Finding]:
        client = self._client
        try:
            await client.check_health()
            self.models = models = await client.models()
            yield Finding(Verdict.OK, f"serves {', '.join(models.cards)} from {models.root}")
            self.metrics = metrics = await client.metrics()
            self.fingerprint = await client.fingerprint()
            ranks = await client.event_sources()
            self.sources = list(ranks.values())
            if len(ranks) > 1:
                self._client = client = client.for_rank(next(iter(ranks)))
                yield Finding(Verdict.NOTE, f"{len(ranks)} data-parallel ranks; trying the first")
            yield _prefix_caching(metrics)
            yield await self._usage(models)
            yield await self._events(models, metrics)
            if self.sources:
                yield await self._replay(self.sources[0])
            rendered = await self._post(f"{Api.CHAT.path}/render", _chat(models))
            yield _render(rendered)
            yield await self._tokens(models, rendered)
            yield await self._tools(models)
            yield _pool(metrics)
        except WorkerError as error:
            yield Finding(Verdict.FAILED, str(error))

    async def _post(self, path: str, body: Body) -> Reply:
        return await self._client.call(path, msgspec.json.encode(body), _GENERATION_SECONDS)

    async def _complete(self, models: Models, tokens: int) -> Reply:
        """Token ids that no cache holds, and low enough for any vocabulary."""
        prompt = [100 + secrets.randbelow(100) for _ in range(tokens)]
        body = {"model": models.default, "prompt": prompt, "max_tokens": 1}
        return await self._post(Api.COMPLETIONS.path, body)

    async def _usage(self, models: Models) -> Finding:
        reply = await self._complete(models, 4)
        answer = Answer(Api.COMPLETIONS)
        answer.read_whole(reply.body)
        if answer.usage is None:
            raise WorkerError(f"a one-token completion answered {reply.status} without usage")
        if answer.usage.cached_tokens is None:
            text = "usage has no cached tokens, so neither clients nor metrics can see hits"
            return Finding(Verdict.MISSING, text, "--enable-prompt-tokens-details")
        return Finding(Verdict.OK, "usage reports cached tokens")

    async def _events(self, models: Models, metrics: Metrics) -> Finding:
        if not self.sources:
            text = "no KV events are offered, so the router can only model this cache"
            return Finding(Verdict.MISSING, text, EVENTS_FLAG)
        source = self.sources[0]
        if not metrics.prefix_caching:
            return Finding(Verdict.NOTE, "KV events cannot be tried without prefix caching")
        async with AsyncExitStack() as stack:
            try:
                queue = await stack.enter_async_context(self._sockets.subscribe(source))
            except (OSError, ValueError, zmq.ZMQError) as error:
                return Finding(Verdict.FAILED, f"{source.endpoint}: {error}", EVENTS_FLAG)
            # Batches sent before the subscription reaches the worker are lost, so try again.
            for _ in range(_EVENT_TRIES):
                await self._complete(models, metrics.block_size + 1)
                if await _arrives(queue):
                    return Finding(Verdict.OK, f"KV events arrive through {source.endpoint}")
        if source.names_host:
            text = (
                f"no KV event came through {source.endpoint}. Unless a router holds that address "
                "now, the worker is sending them to a place where none listens"
            )
        else:
            text = f"no KV event came from {source.endpoint}; is it reachable from this machine?"
        return Finding(Verdict.FAILED, text, None if "*" in source.endpoint else EVENTS_FLAG)

    async def _replay(self, source: EventSource) -> Finding:
        if source.replay_endpoint is None:
            config = {"enable_kv_cache_events": True, "endpoint": source.endpoint}
            config |= {"replay_endpoint": "tcp://*:5657", "topic": source.topic}
            flag = f"--kv-events-config {shlex.quote(msgspec.json.encode(config).decode())}"
            text = "no event replay, so one lost batch empties the router's view of this cache"
            return Finding(Verdict.MISSING, text, flag)
        try:
            # Past every sequence number, so that only the end marker comes back.
            answered = await self._sockets.replay(source, 2**63) is not None
        except (OSError, ValueError, zmq.ZMQError):
            answered = False
        if not answered:
            return Finding(Verdict.FAILED, f"replay at {source.replay_endpoint} does not answer")
        return Finding(Verdict.OK, "lost events can be replayed")

    async def _tokens(self, models: Models, rendered: Reply) -> Finding:
        remedy = "the worker renders each prompt" if rendered.status == 200 else "text is matched"
        try:
            source = self._tokenizer or models.root
            encoder = await asyncio.to_thread(Encoder.load, source, self.fingerprint)
            prompt = encoder.encode(Api.CHAT, _chat(models))
        except TokenizerError as error:
            return Finding(Verdict.FAILED, f"{error}. Until --tokenizer gives one, {remedy}")
        except Unsupported as error:
            return Finding(Verdict.NOTE, f"no local tokens ({error}), so {remedy}")
        if rendered.status != 200:
            return Finding(Verdict.OK, "the tokenizer loads here")
        if prompt.packed != pack_tokens(msgspec.json.decode(rendered.body)["token_ids"]):
            return Finding(Verdict.FAILED, f"local tokens differ from the worker's, so {remedy}")
        return Finding(Verdict.OK, "local tokens equal the worker's")

    async def _tools(self, models: Models) -> Finding:
        reply = await self._post(Api.CHAT.path, _chat(models) | {"tools": [_TOOL]})
        if b"--enable-auto-tool-choice" in reply.body:
            text = "agents' requests with tools are refused; PARSER depends on the model"
            return Finding(
                Verdict.MISSING, text, "--enable-auto-tool-choice --tool-call-parser PARSER"
            )
        if reply.status != 200:
            return Finding(Verdict.NOTE, f"a chat request with a tool answered {reply.status}")
        return Finding(Verdict.OK, "accepts tools")


def _chat(models: Models) -> Body:
    messages = [{"role": "user", "content": "Say hello, or こんにちは."}]
    return {"model": models.default, "messages": messages, "max_tokens": 1}


def _prefix_caching(metrics: Metrics) -> Finding:
    if not metrics.prefix_caching:
        return Finding(Verdict.MISSING, "prefix caching is off", "--enable-prefix-caching")
    if metrics.capacity_tokens == Metrics().capacity_tokens:
        return Finding(Verdict.NOTE, "/metrics gives no cache size; is --disable-log-stats set?")
    size = f"{metrics.capacity_tokens:,} tokens in blocks of {metrics.block_size}"
    return Finding(Verdict.OK, f"the prefix cache holds {size}")


def _pool(metrics: Metrics) -> Finding:
    if metrics.pool_kind is None:
        return Finding(Verdict.NOTE, "no shared pool, so a conversation that moves is recomputed")
    if metrics.tiers.pool_id is None:
        return Finding(Verdict.FAILED, "it cannot reach its pool's store")
    return Finding(Verdict.OK, f"it shares KV through a {metrics.pool_kind} pool")


def _render(rendered: Reply) -> Finding:
    if rendered.status in (403, 404):
        text = "no render endpoints, so the router cannot check its tokens"
        return Finding(Verdict.MISSING, text, "--enable-scale-out")
    if rendered.status != 200:
        return Finding(Verdict.NOTE, f"rendering a chat request answered {rendered.status}")
    return Finding(Verdict.OK, "render endpoints answer")


async def _arrives(queue: asyncio.Queue[Batch]) -> bool:
    try:
        await asyncio.wait_for(queue.get(), _EVENT_SECONDS)
    except TimeoutError:
        return False
    return True
