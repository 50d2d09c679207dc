"""Builds llguidance's matcher from a request's grammar, or says what is wrong with the grammar.

Only a grammar worker may call this: any step may overflow the stack or run away.

The notation `lark` takes Lark, or llguidance's JSON list of grammars that refer to each other. A
schema in that list may come with a `label` for messages, and with `"strict": false`.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from tgi_eagle.core.errors import RequestError

Json = dict[str, Any]

# The defaults for one token end an answer midway if an object has 500 optional properties.
# The worker's limits on time and memory stand in for them.
_LIMITS = LLParserLimits(
    max_items_in_row=1_000_000,
    step_max_items=100_000_000,
    step_lexer_fuel=10_000_000,
    verbose_errors=False,
)
# Given the freedom, small models write whitespace until they run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_SCHEMA_VALUES = ("items", "additionalItems", "additionalProperties")
_NEVER_RELAXED = ("type", "enum", "const")  # a fault in one of these is the schema's own

_QUOTED_CHARACTERS = 200
_PLAIN_CAUSES = {
    "NoExtension": "no text fits it",
    "recursion limit exceeded": "it is nested too deeply",
    "intersection stack level": "a recursive `$ref` cannot be combined with other keywords there",
    "Unable to determine if regex": "the pattern is too complex to combine with other keywords",
    "fuel exhausted": "it is too complex",
    "lexer error: too many": "it is too complex",
    "coerce_one_of": "`oneOf` is supported only where its options plainly exclude each other",
    "lookarounds not supported": "bad regex: `\\b`, and `^` or `$` inside it, are not supported",
}


def build_matcher(tokenizer: LLTokenizer, notation: str, source: str) -> LLMatcher:
    def matcher_of(grammar: str) -> LLMatcher:
        return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)

    if notation == "regex":
        if (len(source) - len(source.rstrip("\\"))) % 2:  # llguidance would drop it
            raise RequestError("the pattern ends in a lone backslash")
        # As in TGI, \d, \w and \s stand for ASCII characters only.
        return matcher_of(f"start: /{regex_to_lark(source, 'dws')}/")
    if notation == "lark" and not source.startswith("{"):
        return matcher_of(source)
    try:
        parts = _parts(notation, source)
        matcher = matcher_of(_grammar(parts))
        if not matcher.is_error():
            return matcher
        for part in parts:
            if "json_schema" in part:
                _relax_or_refuse(part)
        return matcher_of(_grammar(parts))
    except RecursionError as error:
        raise RequestError("it is nested too deeply") from error


def check_matcher(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise RequestError(_cause(matcher.get_error()))


def _parts(notation: str, source: str) -> list[Json]:
    try:
        value = json.loads(source)
    except ValueError as error:
        raise RequestError(f"it is not valid JSON: {error}") from error
    parts: list[Json] = [{"json_schema": value}] if notation == "json" else value["grammars"]
    for part in parts:
        if "json_schema" not in part:
            continue
        if not isinstance(schema := part["json_schema"], dict):
            raise RequestError("a schema must be a JSON object")
        # The user's own `x-guidance` could switch checks off, or make the answer other than JSON.
        schema["x-guidance"] = {**_SPACING, "lenient": not part.get("strict", True)}
        for _, subschema in _subschemas(schema):
            # Pydantic's hint asks for nothing, but llguidance cannot recurse past it.
            subschema.pop("discriminator", None)
    return parts


def _grammar(parts: list[Json]) -> str:
    ours = ("label", "strict")
    return json.dumps({"grammars": [{k: v for k, v in p.items() if k not in ours} for p in parts]})


def _relax_or_refuse(part: Json) -> None:
    """`lenient` skips the keywords that llguidance lacks, but not a value such as a lookahead."""
    schema, label = part["json_schema"], f"{part['label']}: " if "label" in part else ""
    if not part.get("strict", True) and _error(json.dumps(schema)):
        for _, subschema, keyword, _ in _faults(schema):
            if keyword not in _NEVER_RELAXED:
                del subschema[keyword]
    if not (error := _error(json.dumps(schema))):
        return
    for path, _, keyword, fault in _faults(schema):
        # Not every fault is the cause: a definition may be unused, or a branch impossible.
        if fault.partition(":")[0] in error:
            cause = "it is not supported" if fault.startswith("Unimplemented") else _cause(fault)
            raise RequestError(f"{label}`{keyword}` at {_shortened(path)}: {cause}")
    raise RequestError(label + _cause(error))


def _faults(schema: Json) -> Iterator[tuple[str, Json, str, str]]:
    """Each keyword that llguidance refuses by itself: its path, holder, name and error."""
    for path, subschema in _subschemas(schema):
        for keyword, value in list(subschema.items()):
            if keyword in ("$ref", "x-guidance"):
                continue
            if keyword == "patternProperties" and isinstance(value, dict):
                value = dict.fromkeys(value, True)
            elif _children(keyword, value) is not None:
                continue
            if fault := _error(json.dumps({**_context(subschema, keyword), keyword: value})):
                yield path, subschema, keyword, fault


def _context(subschema: Json, keyword: str) -> Json:
    """The sound siblings that may make a keyword too much for llguidance."""
    if subschema.get("type") == "integer":  # integers have narrower bounds than other numbers
        return {"type": "integer"}
    if keyword != "pattern":
        return {}
    siblings = {k: subschema[k] for k in ("minLength", "maxLength", "format") if k in subschema}
    return {k: v for k, v in siblings.items() if not _error(json.dumps({k: v}))}


def _subschemas(schema: Any, path: str = "#") -> Iterator[tuple[str, Json]]:
    if isinstance(schema, dict):
        yield path, schema
        for keyword, value in schema.items():
            for step, child in (_children(keyword, value) or {}).items():
                yield from _subschemas(child, f"{path}/{keyword}{step}")


def _children(keyword: str, value: Any) -> Json | None:
    """The schemas in a keyword's value, by their paths from it, or None if it is no such value."""
    if keyword in _SCHEMA_MAPS and isinstance(value, dict):
        return {f"/{name}": child for name, child in value.items()}
    if keyword in _SCHEMA_LISTS and isinstance(value, list):
        return {f"/{index}": child for index, child in enumerate(value)}
    if keyword in _SCHEMA_VALUES and isinstance(value, dict):
        return {"": value}
    return None


@cache
def _error(schema_json: str) -> str:
    grammar = LLMatcher.grammar_from_json_schema(schema_json)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    return messages[0] if failed else ""


def _cause(error: str) -> str:
    """llguidance's message, without the Lark that it quotes: the user wrote none of that."""
    for sign, cause in _PLAIN_CAUSES.items():
        if sign in error:
            return cause
    if "regex parse error:" in error and (found := re.search(r"^error: (.*)", error, re.MULTILINE)):
        return f"bad regex: {found[1]}"
    error = re.split(r"\n *\d+ \| |<non-verbose/>", error)[0]
    error = re.sub(r'^at \d+\(\d+\): (invalid regex ".*" \(in regex\): )?', "", error)
    return _shortened(" ".join(error.replace("json-schema:///", "").split()))


def _shortened(text: str) -> str:
    half = _QUOTED_CHARACTERS // 2
    return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:half]}...{text[-half:]}"
