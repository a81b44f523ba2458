"""The HTTP handlers of one run of a simulated worker."""

import asyncio
import secrets
import socket
import struct
from array import array
from base64 import b64encode
from dataclasses import dataclass
from functools import partial
from random import Random

import msgspec
from aiohttp import web

from warmroute.api import Api, Body
from warmroute.prompt.keys import TOKEN_BYTES, pack_tokens
from warmroute_bench.worker.config import Faults, WorkerConfig
from warmroute_bench.worker.errors import Refusal
from warmroute_bench.worker.jobs import Frontend, unpack_tokens
from warmroute_bench.worker.replies import REPLIES, Reply
from warmroute_bench.worker.runner import Runner

EMBEDDING_SIZE = 8
# Long enough for a client to read what it was sent, which a reset could otherwise discard.
RESET_AFTER_SECONDS = 0.05


def json_response(body: object, status: int = 200) -> web.Response:
    encoded = msgspec.json.encode(body)
    return web.Response(body=encoded, status=status, content_type="application/json")


@dataclass(slots=True)
class Handlers:
    config: WorkerConfig
    faults: Faults
    frontend: Frontend
    runner: Runner

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.post(api.path, partial(self.generate, api)) for api in Api),
            *(web.post(f"{api.path}/render", partial(self.render, api)) for api in Api),
            web.post("/tokenize", self.tokenize),
            web.post("/v1/messages/count_tokens", self.count_tokens),
            web.post("/v1/embeddings", self.embeddings),
        ]

    async def generate(self, api: Api, request: web.Request) -> web.StreamResponse:
        if self.faults.status:
            raise Refusal("This failure is simulated.", status=self.faults.status)
        job = self.frontend.job(api, await _read(request))
        job.options.session_id = job.options.session_id or request.headers.get("X-Session-ID")
        reply = REPLIES[api](job, self.config)
        with self.runner.submit(job) as progress:
            if job.options.stream:
                response = await self._stream(request, reply, progress)
            else:
                response = await self._whole(request, reply, progress)
        if api is Api.RESPONSES and job.finished:
            self.frontend.remember(reply.id, job)
        return response

    async def render(self, api: Api, request: web.Request) -> web.Response:
        if not self.config.render:
            raise Refusal("Render endpoints need --enable-scale-out.", status=403)
        body = await _read(request)
        if api is Api.RESPONSES and body.get("previous_response_id"):
            raise Refusal("A stored response cannot be rendered.", "previous_response_id")
        job = self.frontend.job(api, body)
        rendered = {
            "request_id": REPLIES[api].id_prefix + secrets.token_hex(8),
            "token_ids": job.token_ids(0, job.prompt_tokens),
            "features": None,
            "sampling_params": {"max_tokens": job.output_tokens},
            "model": job.model,
            "cache_salt": job.options.cache_salt,
        }
        return json_response([rendered] if api is Api.COMPLETIONS else rendered)

    async def tokenize(self, request: web.Request) -> web.Response:
        body = await _read(request)
        api = Api.CHAT if "messages" in body else Api.COMPLETIONS
        self.frontend.check(body, api)
        tokens = unpack_tokens(self.frontend.tokenize(api, body))
        limit = self.frontend.max_model_len
        return json_response(
            {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": None}
        )

    async def count_tokens(self, request: web.Request) -> web.Response:
        body = await _read(request)
        self.frontend.check(body, Api.MESSAGES)
        packed = self.frontend.tokenize(Api.MESSAGES, {**body, "max_tokens": 1})
        return json_response({"input_tokens": len(packed) // TOKEN_BYTES})

    async def embeddings(self, request: web.Request) -> web.Response:
        """Vectors that depend only on the input. They take no engine time and mean nothing."""
        body = await _read(request)
        self.frontend.check({"model": body.get("model")})
        prompts = self._embedding_prompts(body.get("input"))
        data = []
        for index, prompt in enumerate(prompts):
            rng = Random(prompt)
            vector = array("f", (rng.uniform(-1, 1) for _ in range(EMBEDDING_SIZE)))
            as_text = body.get("encoding_format") == "base64"
            embedding = b64encode(vector).decode() if as_text else vector.tolist()
            data.append({"index": index, "object": "embedding", "embedding": embedding})
        tokens = sum(map(len, prompts)) // TOKEN_BYTES
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response(
            {"object": "list", "model": self.config.model, "data": data, "usage": usage}
        )

    def _embedding_prompts(self, value: object) -> list[bytes]:
        if not value:
            raise Refusal("The field `input` is required and cannot be empty.", "input")
        several = isinstance(value, list) and not isinstance(value[0], int)
        try:
            inputs = msgspec.convert(value if several else [value], list[str | list[int]])
            return [
                self.frontend.tokenize(Api.COMPLETIONS, {"prompt": item})
                if isinstance(item, str)
                else pack_tokens(item)
                for item in inputs
            ]
        except (msgspec.ValidationError, OverflowError) as error:
            raise Refusal(f"`input` must be text or token ids: {error}", "input") from error

    async def _stream(
        self, request: web.Request, reply: Reply, progress: asyncio.Event
    ) -> web.StreamResponse:
        job = reply.job
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        try:
            await response.prepare(request)
            await response.write(reply.accepted())
            sent = 0
            while sent < job.output_tokens:
                await progress.wait()
                progress.clear()
                opening = b"" if sent else reply.opening()
                if self.faults.reset_mid_body:
                    await response.write(opening + reply.token(sent))
                    await _reset(request)
                    return response
                ready = range(sent, job.generated)
                sent = ready.stop
                await response.write(opening + b"".join(map(reply.token, ready)))
            await response.write(reply.closing())
        except ConnectionError:
            pass  # The client left, and the caller aborts its job.
        return response

    async def _whole(
        self, request: web.Request, reply: Reply, progress: asyncio.Event
    ) -> web.StreamResponse:
        while not reply.job.finished:
            await progress.wait()
            progress.clear()
        if not self.faults.reset_mid_body:
            return json_response(reply.whole())
        body = msgspec.json.encode(reply.whole())
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        response.content_length = len(body)
        await response.prepare(request)
        await response.write(body[: len(body) // 2])
        await _reset(request)
        return response


async def _read(request: web.Request) -> Body:
    try:
        return msgspec.json.decode(await request.read(), type=Body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"The body is not a JSON object: {error}") from error


async def _reset(request: web.Request) -> None:
    await asyncio.sleep(RESET_AFTER_SECONDS)
    if transport := request.transport:
        no_linger = struct.pack("ii", 1, 0)  # Closing then sends RST instead of FIN.
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        transport.abort()
