"""Lengthens prompts with prose that does not repeat, to see what a long context costs."""

from bisect import bisect_right
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

from tgi_eagle.bench.results import BenchRequest
from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.chat import Message

if TYPE_CHECKING:
    from tgi_eagle.loading.target import Target

_FRAME = "Some background, which you may ignore: {}\n\n"


def padded(request: BenchRequest, tokens: int, target: "Target") -> BenchRequest:
    """Its first user turn begins with as much of Python's manual as brings it to `tokens`."""
    words = " ".join(dict.fromkeys(topics.values())).split()
    index = next(i for i, message in enumerate(request.messages) if message.role == "user")

    def with_words(count: int) -> BenchRequest:
        messages = list(request.messages)
        messages[index] = Message(
            "user", [_FRAME.format(" ".join(words[:count])), *messages[index].parts]
        )
        return request._replace(messages=messages)

    def length(count: int) -> int:
        return len(target.input_processor.encode_chat(with_words(count).messages).tokens)

    if length(0) > tokens:
        raise SetupError(f"{request.location}: the prompt is longer than --context {tokens}")
    return with_words(bisect_right(range(min(tokens, len(words)) + 1), tokens, key=length) - 1)
