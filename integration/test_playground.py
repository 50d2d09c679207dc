"""The playground, in headless Chromium."""

import base64
import json
import re
from contextlib import closing
from io import BytesIO
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from integration.support.asking import answer_about_video, expected_text
from integration.support.browser import (
    needs_chromium,
    router_in_thread,
    start_browser,
    watched_page,
)
from integration.support.held_router import held_engine
from integration.support.learning_double import learning_router
from integration.support.processes import wait_until
from integration.support.relay import Relay
from router_adapter.routes import playground
from tests.support.checkpoints import picture
from tests.support.driving import trained_drafter
from tests.support.videos import clip
from tgi_eagle.inputs.images import FORMATS
from tgi_eagle.learn.status import LearningStatus
from tgi_eagle.speculate.lookup import LookupDrafter

pytestmark = needs_chromium

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>&amp;"
PAYLOAD_LIMIT = 101_000
LARGEST_PICTURE = 75_000
SAMPLE = Path(playground.__file__).with_name("sample.jpg").read_bytes()
TRANSFER = """(encoded) => {
    const transfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
    transfer.items.add(new File([bytes], "picture.png", { type: "image/png" }));
    return transfer;
}"""
PASTE = """(clipboardData) => document.activeElement.dispatchEvent(
    new ClipboardEvent("paste", { clipboardData, bubbles: true }))"""
HIDE = "Object.defineProperty(document, 'hidden', { value: true, configurable: true })"
# Hands the page the server's own events a tenth of a second apart, by its clock.
PACE = """(together) => {
    let now = 0;
    performance.now = () => now += 100;
    window.streams = [];
    window.realFetch ??= fetch;
    window.fetch = async (path, options) => {
        const response = await realFetch(path, options);
        if (!path.endsWith("completions")) return response;
        const events = (await response.text()).split(/(?<=\\n\\n)/);
        streams.push(events.slice(0, -1).map((event) => JSON.parse(event.slice(6))));
        const reads = [events.splice(0, together).join(""), ...events];
        return new Response(new ReadableStream({ start(stream) {
            for (const read of reads) stream.enqueue(new TextEncoder().encode(read));
            stream.close();
        } }));
    };
}"""


@pytest.fixture(scope="module")
def browser():
    with start_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def tab(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture
def page(tab):
    """Shared, since a new tab costs a process."""
    yield tab
    tab.unroute_all()


@pytest.fixture(scope="module")
def stepwise(zoo):
    """An engine, and the URL of a router that sends an event for each of its steps."""
    drafter = trained_drafter(zoo, "gemma3")
    engine = held_engine(zoo.target("gemma3"), drafter=drafter, speculate=4)
    engine.free = True
    with router_in_thread(engine, payload_limit=PAYLOAD_LIMIT) as url:
        yield engine, url


@pytest.fixture
def held(stepwise):
    """The same, but the engine takes three steps and then waits."""
    engine, _ = stepwise
    engine.free = False
    engine.permits.release(3)
    yield stepwise
    engine.free = True


def visit(page, url):
    page.goto(f"{url}/playground")
    expect(page.locator("#model")).not_to_be_empty()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def ask(page, question="What?", tokens=24):
    page.get_by_label("Question").fill(question)
    page.get_by_label("Most tokens").fill(str(tokens))
    button(page, "Ask").click()


def choose(page, name, content):
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": content})


def dictate(page, text):
    """Makes the model write this text."""

    def add_grammar(route):
        form = {"response_format": {"type": "regex", "value": re.escape(text)}}
        route.continue_(post_data=json.dumps(route.request.post_data_json | form))

    page.route("**/v1/chat/completions", add_grammar)


def expect_status(page, text):
    expect(page.get_by_role("status")).to_contain_text(text)


def expect_answers(page, zoo, parts):
    expect_status(page, "The same answer")
    expected = expected_text(zoo.oracle("gemma3"), parts).lstrip()
    assert page.locator(".text").all_text_contents() == [expected] * 2


def expect_no_answers(page):
    assert not "".join(page.locator(".text, .figures, .ending").all_text_contents())


def test_a_picture_gets_the_same_answer_twice_and_the_next_clears_them(zoo, server, page):
    visit(page, server.url)
    name = server.http.get("/info").json()["draft"]
    expect(page.locator("#draft")).to_have_text(f"Draft: {name}, up to 4 guesses a step")
    expect(page.locator("#lookup")).to_be_hidden()
    first, second = (
        page.evaluate_handle(TRANSFER, base64.b64encode(picture(seed)).decode()) for seed in (5, 6)
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": first})
    ask(page)
    expect_answers(page, zoo, [picture(5), "What?"])
    assert page.locator("#plain mark").count() == 0 < page.locator("#speculative mark").count()
    expect(page.locator(".ending")).to_contain_text(["Cut off at “Most tokens”"] * 2)

    page.evaluate(PASTE, second)
    expect(page.get_by_role("status")).to_be_empty()
    expect_no_answers(page)
    ask(page)
    expect_answers(page, zoo, [picture(6), "What?"])
    button(page, "Remove the picture").click()
    expect_no_answers(page)


def test_a_video_is_chosen_dropped_or_pasted_and_shown(zoo, page, stepwise):
    engine = held_engine(zoo.target("qwen2_5_vl"))
    engine.free = True
    clips = [clip(seed, container=kind) for seed, kind in enumerate(["mp4", "webm", "mov"])]
    chosen, dropped, pasted = clips
    expected = [answer_about_video(engine.target, content, "What?") for content in clips]
    assert len(set(expected)) == 3

    def transfer(content):
        return page.evaluate_handle(TRANSFER, base64.b64encode(content).decode())

    def expect_answers_about(number):
        ask(page)
        expect_status(page, "The same answer")
        assert page.locator("#plain .text").text_content().strip() == expected[number].strip()

    with router_in_thread(engine, payload_limit=PAYLOAD_LIMIT) as url:
        visit(page, url)
        expect(page.locator("#hint")).to_have_text("Drop, paste or choose a picture or video")
        choose(page, "a.mp4", chosen)
        expect(page.get_by_label("Question")).to_have_value("Describe this video in detail.")
        expect_answers_about(0)
        page.dispatch_event("#drop", "drop", {"dataTransfer": transfer(dropped)})
        expect_no_answers(page)
        expect(page.get_by_label("Your video")).to_have_js_property("videoWidth", 96)
        expect(page.get_by_label("Your video")).to_be_visible()
        expect_answers_about(1)
        page.evaluate(PASTE, transfer(pasted))
        expect_no_answers(page)
        expect_answers_about(2)
        button(page, "Remove the video").click()
        expect(page.get_by_label("Your video")).to_be_hidden()

        choose(page, "cut.mp4", chosen[:500])
        expect_status(page, "“cut.mp4” cannot be used")
        choose(page, "long.mp4", chosen + bytes(LARGEST_PICTURE))
        expect_status(page, "takes videos of up to 75.0 kB")

    visit(page, stepwise[1])
    choose(page, "a.mp4", chosen)
    expect_status(page, "“a.mp4” is a video, and this model takes none")


def test_the_sample_is_asked_about_with_the_keyboard_alone_on_a_phone(zoo, server, page):
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, server.url)
    page.get_by_label("Most tokens").fill("24")
    page.keyboard.press("Enter")
    expect_status(page, "Choose a picture first")
    expect(page.get_by_role("status")).to_be_in_viewport()
    for _ in range(2):
        page.keyboard.press("Shift+Tab")
    expect(button(page, "Use a sample picture")).to_be_focused()
    page.keyboard.press("Enter")
    expect(button(page, "Ask")).to_be_focused()
    expect(page.get_by_text("Stefan van der Walt, CC0")).to_be_visible()
    page.keyboard.press("Enter")
    expect_answers(page, zoo, [SAMPLE, "Describe this picture in detail."])
    assert page.get_by_alt_text("Your picture").evaluate("image => image.naturalWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.set_viewport_size({"width": 1280, "height": 720})


def test_markup_from_the_model_a_file_name_or_the_server_stays_text(server, page):
    info = server.http.get("/info").json() | {"model_id": MARKUP, "draft": MARKUP}
    page.route("**/info", lambda route: route.fulfill(json=info))
    dictate(page, MARKUP)
    visit(page, server.url)
    ask(page, MARKUP, tokens=60)
    expect_status(page, "The same answer")
    assert page.locator(".text").all_text_contents() == [MARKUP] * 2
    assert page.locator(".ending").all_text_contents() == [""] * 2
    choose(page, MARKUP, b"text")
    expect_status(page, MARKUP)
    expect(page.locator("#model, #draft")).to_contain_text([MARKUP] * 2)
    assert page.locator("img:not(#preview), b").count() == 0


def test_a_file_that_cannot_be_used_is_refused_when_it_is_picked(stepwise, page):
    visit(page, stepwise[1])
    vast = BytesIO()
    Image.new("1", (16_000, 16_000)).save(vast, "PNG")
    for name, content, message in [
        ("notes.png", b"BMW service notes, spring", "“notes.png” is not a picture"),
        ("empty.png", b"", "“empty.png” is not a picture"),
        ("drawing.svg", b'<svg xmlns="http://www.w3.org/2000/svg"/>', "Choose a JPEG, PNG,"),
        ("long.jpg", SAMPLE.ljust(LARGEST_PICTURE + 1), re.compile("too large.*up to 75.0 kB")),
        ("torn.jpg", SAMPLE[:2000], "“torn.jpg” cannot be used: it is damaged"),
        ("vast.png", vast.getvalue(), re.compile("“vast.png” cannot be used: .* pixels")),
    ]:
        choose(page, name, content)
        expect_status(page, message)
        expect(page.get_by_alt_text("Your picture")).to_be_hidden()

    choose(page, "just.jpg", SAMPLE.ljust(LARGEST_PICTURE))
    ask(page, tokens=1)
    expect_status(page, "The same answer")
    ask(page, "?" * 2000)
    expect_status(page, "The request is too large")
    ask(page, tokens=600)
    expect_status(page, re.compile("The server refused: .* 600 new tokens exceed the limit"))


def test_every_format_that_the_server_reads_is_taken_whatever_the_browser_shows(stepwise, page):
    visit(page, stepwise[1])
    image = Image.open(BytesIO(picture(1)))
    for kind in [*FORMATS, "HEIC"]:
        file = BytesIO()
        if kind == "HEIC":
            pillow_heif.from_pillow(image).save(file)
        else:
            image.save(file, kind)
        with page.expect_response("**/tokenize") as checked:
            choose(page, "no-suffix", file.getvalue())
        assert checked.value.ok, kind
    expect(page.locator("#hint")).to_contain_text("“no-suffix” is chosen. This browser cannot show")
    ask(page, tokens=1)
    expect_status(page, "The same answer")


def test_speeds_count_every_token_after_the_first_delivery(stepwise, page):
    visit(page, stepwise[1])
    plain, speculative = page.locator(".figures").all()
    page.evaluate(PACE, 1)
    ask(page)
    expect_status(page, "times the speed")
    steps = page.evaluate("streams[1].find((chunk) => chunk.speculation).speculation.steps")
    assert steps < 23
    expect(plain).to_have_text("24 tokens, 10.0 a second, 1.00 a step")
    expect(speculative).to_contain_text(f"24 tokens, {230 / steps:.1f} a second")
    expect_status(page, f"at {23 / steps:.2f} times the speed")

    # Now the first delivery has three tokens, and the last token is an end of turn, with no text.
    page.evaluate(PACE, 3)
    dictate(page, "0123456789ab")
    ask(page)
    expect(plain).to_have_text("13 tokens, 10.0 a second, 1.00 a step")
    expect_status(page, "The same answer")


@pytest.mark.parametrize(("text", "together"), [("No", 1), ("0123456789ab", 99)])
def test_an_answer_of_few_tokens_or_one_delivery_gets_no_speed(stepwise, page, text, together):
    visit(page, stepwise[1])
    page.evaluate(PACE, together)
    dictate(page, text)
    ask(page)
    expect_status(page, "The same answer. It was too short to time")
    figures = f"{len(text) + 1} tokens, too short to time"
    expect(page.locator(".figures")).to_contain_text([figures] * 2)


def test_a_double_click_asks_once_and_goes_on(zoo, held, page):
    engine, url = held
    visit(page, url)
    chats = []
    page.route("**/completions", lambda route: (chats.append(route.request), route.continue_()))
    page.get_by_label("Question").fill("What?")
    page.get_by_label("Most tokens").fill("24")
    button(page, "Ask").dblclick()
    expect(page.locator("#plain .figures")).to_contain_text("3 tokens")
    engine.free = True
    expect_answers(page, zoo, ["What?"])
    assert len(chats) == 2
    button(page, "Use a sample picture").dblclick(delay=100)
    expect(page.get_by_alt_text("Your picture")).to_be_visible()


@pytest.mark.parametrize("how", ["button", "escape", "new-picture"])
def test_an_answer_can_be_stopped_while_the_question_is_empty(held, page, how):
    engine, url = held
    visit(page, url)
    ask(page)
    expect(page.locator("#plain .figures")).to_contain_text("3 tokens")
    page.get_by_label("Question").clear()
    with page.expect_event("requestfailed"):
        if how == "button":
            button(page, "Stop").dblclick(force=True)
        elif how == "escape":
            page.keyboard.press("Escape")
        else:
            choose(page, "next.png", picture(2))
    engine.free = True
    wait_until(lambda: engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity)
    expect(button(page, "Ask")).to_be_enabled()
    if how == "new-picture":
        expect_no_answers(page)
    else:
        expect_status(page, "Stopped.")
        expect(page.locator(".ending")).to_have_text(["Stopped here.", ""])


def test_a_server_that_is_gone_is_named_and_found_again(zoo, held, page):
    engine, url = held
    with closing(Relay(url)) as relay:
        visit(page, relay.url)
        ask(page)
        expect(page.locator("#plain .figures")).to_contain_text("3 tokens")
        relay.close()
        expect_status(page, "The answer was cut off: the connection to the server was lost.")
        expect(page.locator(".ending")).to_have_text(["Cut off here.", ""])
        ask(page)
        expect_status(page, "The server cannot be reached")
        expect(page.locator("#plain .text")).not_to_be_empty()
        engine.free = True
        relay.connect()
        ask(page)
        expect_answers(page, zoo, ["What?"])


def test_a_failed_step_is_told_with_its_cause(held, page, monkeypatch):
    engine, url = held
    visit(page, url)
    ask(page)
    expect(page.locator("#plain .figures")).to_contain_text("3 tokens")

    def fail(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(engine, "step", fail)
    engine.free = True
    expect_status(page, re.compile("The answer was cut off: .*out of memory"))


def test_a_proxy_with_no_server_behind_it_is_told_in_plain_words(server, page):
    page.route("**/info", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    page.goto(f"{server.url}/playground")
    expect_status(page, "The server cannot be reached")
    page.unroute_all()
    ask(page)
    expect_status(page, "The same answer")
    expect(page.locator("#draft")).to_contain_text("Draft: ")


def test_a_missing_key_and_a_wrong_one_are_told_apart(zoo, page):
    engine = held_engine(zoo.target("llama"))
    engine.free = True
    with router_in_thread(engine, api_key="clé-€") as url:
        visit(page, url)
        expect(page.locator("#draft")).to_contain_text("Speculation is off")
        ask(page)
        expect_status(page, "This server needs its API key.")
        expect(page.get_by_label("API key")).to_be_focused()
        for key, message in [("€", "That API key is wrong."), ("clé-€ ", "both times plain")]:
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")
            expect_status(page, message)


def test_a_text_model_with_lookup_takes_no_picture_and_says_how_to_get_a_draft(zoo, page):
    engine = held_engine(zoo.target("llama"), drafter=LookupDrafter())
    engine.free, engine.draft_name = True, "lookup"
    with router_in_thread(engine) as url:
        visit(page, url)
        expect(page.locator("#draft")).to_contain_text("No draft, so lookup makes")
        expect(page.get_by_text("tgi-eagle train")).to_be_visible()
        expect(button(page, "Use a sample picture")).to_be_hidden()
        choose(page, "a.png", picture(1))
        expect_status(page, "This model reads text only")
        page.get_by_label("Question").press("Control+Enter")
        expect_status(page, "The same answer")


def test_a_server_that_learns_says_so_and_its_chart_follows_swaps_by_itself(zoo, browser):
    with learning_router(zoo, None) as (engine, http, learner), watched_page(browser) as page:
        page.add_init_script(HIDE)  # a hidden page does not refresh
        visit(page, str(http.base_url).rstrip("/"))
        expect(page.locator("#storing")).to_be_hidden()
        expect(page.locator("#chart")).to_contain_text("No traffic yet")

        # As if it were restarted with --learn, just as the visitor asks.
        learner.status = LearningStatus("paused", stored_answers=1, stored_bytes=2_500_000_000)
        ask(page, "Why?")
        expect_status(page, "This server stores prompts")
        assert not learner.added
        page.evaluate("delete document.hidden")
        expect(page.locator("#storing")).to_contain_text("stores your prompts")
        expect(page.locator("#learning")).to_contain_text("with 1 answer (2.5 GB) stored")

        ask(page, "Why?")
        expect_answers(page, zoo, ["Why?"])
        page.get_by_label("Do not store mine").check()
        ask(page, "How?")
        expect_answers(page, zoo, ["How?"])
        assert [request.store for request in learner.added] == [True, True, False, False]
        expect(page.locator("#chart circle")).not_to_have_count(0)

        engine.swap_drafter(trained_drafter(zoo, "gemma3"), MARKUP)
        learner.status = LearningStatus(learnt_tokens=12_345, held_out_tokens_per_step=1.8)
        expect(page.locator("#draft")).to_contain_text(f"Draft: {MARKUP}")
        expect(page.locator("#chart .swap")).to_have_text(f"Swapped to {MARKUP}")
        expect(page.locator("#learning")).to_contain_text("from 12,345 tokens, and makes 1.80")
        body = {"inputs": "a", "parameters": {"max_new_tokens": 24, "details": True}}
        counts = http.post("/generate", json=body).json()["details"]["speculation"]
        tau = 1 + counts["accepted"] / counts["steps"]
        latest = page.locator("#chart circle").last
        expect(latest).to_contain_text(re.compile(f"over {counts['steps']} steps, .*, <img"))
        assert float(latest.text_content().split()[0]) == pytest.approx(tau, abs=0.006)
        assert page.locator("img:not(#preview), b").count() == 0
