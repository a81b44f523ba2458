"""A minimal worker whose every route the test can replace."""

from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

TOKEN = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'
DONE = b"data: [DONE]\n\n"


async def stream(request, *chunks):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for chunk in chunks:
        await response.write(chunk)
    return response


@asynccontextmanager
async def scripted_worker(tokenizer, **routes):
    """Yields its URL and its handlers, which are named after the last part of their path."""

    async def models(_):
        return web.json_response({"data": [{"id": "sim", "root": str(tokenizer)}]})

    async def health(_):
        return web.Response()

    async def handle(request):
        if handler := routes.get(request.path.rpartition("/")[2]):
            return await handler(request)
        raise web.HTTPNotFound

    routes = {"models": models, "health": health} | routes
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        yield str(server.make_url("")), routes
