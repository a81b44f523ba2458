"""A real Chromium, from the path."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

# The browser talks to the router under test and to nothing else.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
async def page():
    """Every test also checks that the page threw nothing, and asked no other host for anything."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        reason = "DASHBOARD NOT TESTED: there is no chromium on the path"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        opened = await browser.new_page(viewport={"width": 1280, "height": 900})
        errors, urls = [], []
        opened.on("pageerror", lambda error: errors.append(error))
        opened.on("console", lambda m: "Content Security" in m.text and errors.append(m.text))
        opened.on("request", lambda request: urls.append(request.url))
        yield opened
        await browser.close()
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
