"""The examples of `/docs`. The routes come from the OpenAPI document, so none can be left out."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from integration.support.browser import (
    needs_chromium,
    router_in_thread,
    start_browser,
    watched_page,
)
from integration.support.held_router import held_engine
from integration.support.processes import http_client

OPENAPI = "/api-doc/openapi.json"


def operations(http):
    paths = http.get(OPENAPI).json()["paths"]
    return [(method, path, paths[path][method]) for path in paths for method in paths[path]]


def examples(operation):
    """Its bodies by name."""
    content = operation["requestBody"]["content"]["application/json"]
    assert content.get("examples"), f"no example of: {operation['summary']}"
    return {name: example["value"] for name, example in content["examples"].items()}


def assert_answered(status, text):
    assert status == 200, text
    assert '"error_type"' not in text  # a stream fails after its status


@needs_chromium
def test_every_example_runs_unchanged_through_try_it_out(server):
    with start_browser() as browser, watched_page(browser) as page:
        page.goto(f"{server.url}/docs")

        def execute(block):
            with page.expect_response(lambda r: r.request.resource_type == "fetch") as answer:
                block.get_by_role("button", name="Execute").click()
            assert_answered(answer.value.status, answer.value.text())
            expect(block.locator(".live-responses-table tbody")).to_contain_text("200")
            return answer.value.request

        for method, path, operation in operations(server.http):
            if method == "get" and "parameters" not in operation:
                continue
            block = page.locator(f'.opblock-{method}:has([data-path="{path}"])')
            block.locator(".opblock-summary-control").click()
            block.get_by_role("button", name="Try it out").click()
            if method == "get":
                execute(block)
            else:
                menu = block.locator(".opblock-section-request-body .examples-select select")
                for name, body in examples(operation).items():
                    menu.select_option(name)
                    assert execute(block).post_data_json == body
            block.locator(".opblock-summary-control").click()


@pytest.mark.parametrize(
    ("family", "settings", "chats"),
    [
        ("llama", {}, ["Text", "Stream", "JSON schema", "Tool call"]),
        ("idefics3", {"disable_grammar_support": True}, ["Text", "Stream", "Picture"]),
    ],
)
def test_a_server_offers_only_examples_that_it_can_run(zoo, family, settings, chats):
    engine = held_engine(zoo.target(family))
    engine.free = True
    with router_in_thread(engine, **settings) as url, http_client(url) as http:
        offered = {}
        for method, path, operation in operations(http):
            if method == "post":
                offered[path] = examples(operation)
                replies = [http.post(path, json=body) for body in offered[path].values()]
            else:
                parameters = operation.get("parameters", [])
                values = {each["name"]: quote(each["example"], safe="") for each in parameters}
                replies = [http.get(path.format(**values))]
            for reply in replies:
                assert_answered(reply.status_code, reply.text)
    assert list(offered["/v1/chat/completions"]) == chats


def test_every_body_has_a_schema_that_names_its_examples_fields(server):
    schemas = server.http.get(OPENAPI).json()["components"]["schemas"]
    for method, _, operation in operations(server.http):
        if method == "post":
            reference = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
            fields = schemas[reference.rpartition("/")[2]]["properties"]
            assert all(body.keys() <= fields.keys() for body in examples(operation).values())
    assert "max_completion_tokens" in schemas["ChatBody"]["properties"]
