"""The requests that `/docs` offers under "Try it out". Each runs unchanged on this server."""

from router_adapter.routes.bodies import Json
from router_adapter.service import Service

_QUESTION = "Why is the sky blue?"
_OPENING = "The sky is blue because"
_RED_SQUARE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgCAIAAAD8GO2jAAAAKElEQVR42u3NQQ0AAAgE"
    "oNP+nTWFDzcoQE1udQQCgUAgEAgEAsGTYAGjxAE/G/Q2tQAAAABJRU5ErkJggg=="
)
_WEATHER = {
    "type": "object",
    "properties": {"sky": {"enum": ["clear", "cloudy"]}, "warm": {"type": "boolean"}},
    "required": ["sky", "warm"],
    "additionalProperties": False,
}


def add_examples(document: Json, service: Service) -> None:
    """Without them, Swagger UI fills every field of a request with a placeholder."""
    bodies = _bodies(service.model.takes_images, not service.settings.disable_grammar_support)
    for path, operations in document["paths"].items():
        if "post" in operations and path in bodies:
            content = operations["post"]["requestBody"]["content"]["application/json"]
            content["examples"] = {name: {"value": body} for name, body in bodies[path].items()}
        for parameter in operations.get("get", {}).get("parameters", []):
            if parameter["name"] == "model_id":
                parameter["example"] = service.names[0]


def _bodies(takes_images: bool, takes_grammars: bool) -> dict[str, dict[str, Json]]:
    """By path, then by the name in the menu. The first is shown at once."""
    chat = {"Text": _chat(_QUESTION), "Stream": _chat(_QUESTION, stream=True)}
    if takes_images:
        picture = {"type": "image_url", "image_url": {"url": _RED_SQUARE}}
        chat["Picture"] = _chat([picture, {"type": "text", "text": "What colour is this?"}])
    if takes_grammars:
        schema = {"type": "json_schema", "json_schema": {"name": "weather", "schema": _WEATHER}}
        tool = {"type": "function", "function": {"name": "note_weather", "parameters": _WEATHER}}
        remark = "It is a warm day without a cloud."
        chat["JSON schema"] = _chat(remark, response_format=schema)
        chat["Tool call"] = _chat(remark, tools=[tool], tool_choice="required", max_tokens=96)
    generate = {"Text": {"inputs": _OPENING, "parameters": {"max_new_tokens": 32}}}
    return {
        "/": generate,
        "/generate": generate,
        "/generate_stream": generate,
        "/tokenize": {"Text": {"inputs": _QUESTION}},
        "/v1/chat/completions": chat,
        "/v1/completions": {"Text": {"prompt": _OPENING, "max_tokens": 32, "temperature": 0}},
        "/v1/responses": {"Text": {"input": _QUESTION, "max_output_tokens": 32}},
    }


def _chat(content: str | list[Json], **fields: object) -> Json:
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": 32, "temperature": 0, **fields}
