"""Headless Chromium, and a router for it that a test can hold up."""

import shutil
from contextlib import contextmanager

import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect, sync_playwright

from integration.support.held_router import router

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="not on PATH: chromium")


@contextmanager
def start_browser():
    """Keep it for one module at most: `asyncio.run` fails while Playwright is open."""
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@contextmanager
def watched_page(browser):
    """Fails if a script raises, or if the page asks anything of another host."""
    page, urls, errors = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors
    assert all(
        url.startswith(("http://127.0.0.1:", "blob:http://127.0.0.1:", "data:")) for url in urls
    )


@contextmanager
def router_in_thread(engine, **settings):
    """Yields its URL."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(router(engine, **settings)) as (client, _),
    ):
        yield str(client.base_url).rstrip("/")
