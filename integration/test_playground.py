"""The two pages, in headless Chromium."""

import base64
import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from integration.support.asking import expected_text
from tests.support.checkpoints import picture

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="not on PATH: chromium")

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>&amp;"
DROP = """(encoded) => {
    const transfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
    transfer.items.add(new File([bytes], "picture.png", { type: "image/png" }));
    return transfer;
}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def page(browser, server):
    page, urls, errors = browser.new_page(base_url=server.url), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", errors.append)
    page.goto("/playground")
    yield page
    page.close()
    assert not errors
    assert all(url.startswith((server.url, "data:")) for url in urls)


def ask(page, question):
    page.get_by_label("Question").fill(question)
    page.get_by_label("Most tokens").fill("24")
    page.get_by_role("button", name="Ask").click()


def test_a_dropped_picture_gets_the_same_answer_twice_with_drafted_tokens_marked(zoo, page):
    expect(page.locator("#model")).to_contain_text("4 draft nodes a step")
    transfer = page.evaluate_handle(DROP, base64.b64encode(picture(5)).decode())
    page.dispatch_event("#drop", "drop", {"dataTransfer": transfer})
    expect(page.get_by_alt_text("Your picture")).to_be_visible()
    ask(page, "What?")
    expect(page.get_by_role("status")).to_contain_text("The same answer")
    expected = expected_text(zoo.oracle("gemma3"), [picture(5), "What?"]).lstrip()
    assert page.locator(".text").all_text_contents() == [expected] * 2
    assert page.locator("#plain mark").count() == 0 < page.locator("#speculative mark").count()


def test_a_models_markup_stays_text(page):
    def ask_for_markup(route):
        form = {"response_format": {"type": "regex", "value": re.escape(MARKUP)}, "max_tokens": 60}
        route.continue_(post_data=json.dumps(route.request.post_data_json | form))

    page.route("**/v1/chat/completions", ask_for_markup)
    ask(page, "?")
    expect(page.get_by_role("status")).to_contain_text("The same answer")
    assert page.locator(".text").all_text_contents() == [MARKUP] * 2
    assert page.locator(".text img, .text b").count() == 0


def test_a_refusal_is_shown_and_the_page_goes_on(page):
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": b"text"})
    expect(page.get_by_role("button", name="Remove the picture")).to_be_visible()
    ask(page, "?")
    expect(page.get_by_role("status")).to_contain_text("image 1 cannot be used")
    page.get_by_role("button", name="Remove the picture").click()
    ask(page, "?")
    expect(page.get_by_role("status")).to_contain_text("The same answer")


def test_the_api_page_describes_the_routes(page):
    page.goto("/docs")
    page.get_by_text("The next turn of a chat").click()
    expect(page.locator(".opblock-body")).to_contain_text("max_completion_tokens")
