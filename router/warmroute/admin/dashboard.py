"""Serves the dashboard's files. They hold no data, which the page gets from the admin API."""

from functools import partial
from pathlib import Path

from aiohttp import web

_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

FILES = {f"/static/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _TYPES}
FILES["/"] = FILES.pop("/static/index.html")


def routes() -> list[web.RouteDef]:
    return [web.get(path, partial(_send, file)) for path, file in FILES.items()]


async def _send(file: Path, _: web.Request) -> web.FileResponse:
    kind = f"{_TYPES[file.suffix]}; charset=utf-8"
    return web.FileResponse(file, headers=_HEADERS | {"Content-Type": kind})
