from types import SimpleNamespace

import pytest

from router_adapter.routes.tools import CallReader

CALL = '{"name": "f", "arguments": {"a": {"b": "}"}}}'


@pytest.mark.parametrize("piece", [1, 3, 99])
@pytest.mark.parametrize("cut", [0, 1, 2, 4])
def test_arguments_lose_only_the_calls_own_brace_wherever_the_answer_ends(piece, cut):
    text, reader = CALL[: len(CALL) - cut], CallReader()
    pieces = [(text[i : i + piece], None) for i in range(0, len(text), piece)]
    calls = [reader.push(*each)[1] for each in [*pieces, ("", SimpleNamespace(reason="length"))]]
    arguments = "".join(call["function"]["arguments"] for call in calls if call)
    assert arguments == CALL[CALL.index('{"a"') : len(CALL) - max(cut, 1)]
