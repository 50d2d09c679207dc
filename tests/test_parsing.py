"""The router counts a body's items before it parses them."""

import io
import json
import random

import pytest

from router_adapter.errors import InvalidRequestError
from router_adapter.routes import parsing
from router_adapter.routes.completions import CompletionBody


def parse(body, encoding="utf-8"):
    content = json.dumps(body, ensure_ascii=False).encode(encoding)
    return parsing.parse_body(io.BytesIO(content), CompletionBody)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_marks_inside_strings_never_count_wherever_a_slice_ends(monkeypatch, encoding):
    rng = random.Random(0)
    for _ in range(200):
        texts = ["".join(rng.choices('\\\\",[{é', k=rng.randrange(12))) for _ in range(5)]
        monkeypatch.setattr(parsing, "_SLICE_CHARACTERS", rng.randrange(1, 9))
        monkeypatch.setattr(parsing, "MAX_CONTAINERS", 2)
        monkeypatch.setattr(parsing, "MAX_VALUES", 5)
        assert parse({"prompt": texts}, encoding)[0].prompt == texts
        with pytest.raises(InvalidRequestError, match="limit of 5 JSON values"):
            parse({"prompt": [*texts, ""]}, encoding)
        with pytest.raises(InvalidRequestError, match="limit of 2 JSON objects"):
            parse({"prompt": [*texts[1:], [1]]}, encoding)


def test_a_body_weighs_what_it_takes_in_memory():
    (_, narrow), (_, wide) = (parse({"prompt": first + "a" * 100_000}) for first in "a😀")
    assert 100_000 < narrow < 110_000 and 400_000 < wide < 410_000
