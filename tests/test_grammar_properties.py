"""A generated grammar is refused with its cause, or a random walk through it ends in valid text."""

import json
import random
import re
from collections import Counter

import jsonschema
import pytest

from tests.support.checkpoints import EOS_IDS, TOKEN
from tests.support.grammars import allowed_tokens
from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.grammar import GrammarCompiler

CASES = 120
NAMES = ["a", "b", "é", 'q"', "type", "a/b"]
VALUES = [None, True, 0, -3, 2.5, "", "x\n", "é", [], [1, "a"], {"k": None}]
ATOMS = ["a", "b", "é", "/", '"', " ", ".", r"\.", r"\\", r"\d", r"\w", r"\s", r"\D", r"\n"]
ATOMS += ["[a-c]", "[^a-y]", r"[\d_]", "[é-ü]"]
BAD_ATOMS = ["(", "[", r"\1", "(?=a)", r"\b", "a{3,1}"]
REPEATS = ["", "", "", "?", "*", "+", "{2}", "{0,3}", "{2,}", "+?"]
BAD_KEYWORDS = [{"uniqueItems": True}, {"not": {}}, {"format": "path"}, {"minLength": -1}]
CLOSERS = {TOKEN[character] for character in '"]},'} | set(EOS_IDS)
CLEAR_CAUSES = (
    r"bad regex|no text fits|Unsatisfiable|too complex|circular|`[$\w]+` (at #|is |cannot)"
)


def random_regex(rng, depth=2):
    def term():
        if depth and rng.random() < 0.3:
            options = [random_regex(rng, depth - 1) for _ in range(rng.randint(1, 3))]
            return f"({'|'.join(options)})" + rng.choice(["", "?", "{2}"])
        return rng.choice(BAD_ATOMS if rng.random() < 0.02 else ATOMS) + rng.choice(REPEATS)

    return "".join(term() for _ in range(rng.randint(1, 3)))


def random_schema(rng, depth=3):
    def some(**keywords):
        return {name: value for name, value in keywords.items() if rng.random() < 0.5}

    def inner():
        return random_schema(rng, depth - 1)

    leaves = ["string", "integer", "number", "enum", "types", "ref"]
    kind = rng.choice(leaves + ["object", "array", "anyOf", "allOf", "oneOf", "object"] * depth)
    low, size = rng.randint(-20, 20), rng.randint(0, 3)
    if kind == "string":
        lengths = some(minLength=size, maxLength=size + rng.randint(0, 6))
        schema = {"type": kind, **lengths, **some(pattern=f"^{random_regex(rng, 1)}$")}
    elif kind == "integer":
        bounds = some(minimum=low, exclusiveMaximum=low + rng.randint(0, 200))
        schema = {"type": kind, **bounds, **some(multipleOf=size + 1)}
    elif kind == "number":
        schema = {"type": kind, **some(minimum=low / 4, maximum=low / 4 + size)}
    elif kind == "enum":
        schema = {"enum": rng.sample(VALUES, size + 1)}
    elif kind == "types":
        schema = {"type": rng.sample(["null", "boolean", "string", "integer"], 2)}
    elif kind == "ref":
        schema = {"$ref": "#/$defs/list"}
    elif kind == "array":
        counts = some(minItems=size, maxItems=size + 1, prefixItems=[inner()])
        schema = {"type": kind, "items": inner(), **counts}
    elif kind == "object":
        names = rng.sample(NAMES, size)
        schema = {"type": kind, "properties": {name: inner() for name in names}}
        schema |= some(required=names[:2], additionalProperties=rng.choice([False, inner()]))
    else:
        schema = {kind: [inner(), inner()]}
    return schema | (rng.choice(BAD_KEYWORDS) if rng.random() < 0.02 else {})


def random_document(rng):
    more = {"type": "array", "items": {"$ref": "#/$defs/list"}, "maxItems": 1}
    definitions = {"list": {"anyOf": [{"type": "null"}, more]}}
    return json.dumps(random_schema(rng) | {"$defs": definitions})


def random_walk(grammar, rng):
    """The tokens of a whole answer, or None if it is not over in time."""
    constraint, tokens = grammar.copy(), []
    while len(tokens) < 300:
        allowed = allowed_tokens(constraint)
        closers = sorted(CLOSERS.intersection(allowed))
        token = rng.choice(closers if closers and rng.random() < 0.4 else allowed)
        if token in EOS_IDS:
            return tokens
        constraint.advance(token)
        tokens.append(token)
    return None


def check_json(source, text):
    jsonschema.Draft202012Validator(json.loads(source)).validate(json.loads(text))


def check_regex(source, text):
    assert re.fullmatch(source, text, re.ASCII), (source, text)


@pytest.mark.parametrize(
    ("notation", "generate", "check"),
    [("json", random_document, check_json), ("regex", random_regex, check_regex)],
    ids=["json", "regex"],
)
def test_a_grammar_is_refused_clearly_or_holds(zoo, notation, generate, check):
    target, outcomes = zoo.target("llama"), Counter()
    compiler = GrammarCompiler(target)
    for seed in range(CASES):
        rng = random.Random(seed)
        source = generate(rng)
        try:
            grammar = compiler.compile(notation, source)
        except RequestError as error:
            assert re.search(CLEAR_CAUSES, str(error)), source
            assert "start:" not in str(error)
            outcomes["refused"] += 1
            continue
        if (tokens := random_walk(grammar, rng)) is not None:
            check(source, target.tokenizer.decode(tokens))
            outcomes["valid"] += 1
    assert outcomes["refused"] > 0
    assert outcomes["valid"] > CASES / 2
