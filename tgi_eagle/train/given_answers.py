"""Finds the tokens of the answers that a chat comes with."""

from itertools import takewhile

from tgi_eagle.core.errors import RequestError
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.prompt import ImageItem, Prompt
from tgi_eagle.loading.target import Target


def encode_answered(target: Target, messages: list[Message[ImageItem]]) -> tuple[Prompt, list[int]]:
    """The whole chat, and the positions of its answers.

    An answer lies between what the template makes of the chat without it and with it.
    """
    text = target.input_processor.encode_chat(messages, open_answer=False)
    if len(text.tokens) > target.spec.max_positions:
        raise RequestError(
            f"its {len(text.tokens)} tokens exceed the context of {target.spec.max_positions}"
        )

    def tokens_in(count: int, open_answer: bool) -> int:
        start = target.input_processor.encode_chat(messages[:count], open_answer)
        return _count_common(start.tokens, text.tokens)

    def answer_at(index: int) -> range:
        if found := range(max(1, tokens_in(index, True)), tokens_in(index + 1, False)):
            return found
        # Qwen3's template writes an answer otherwise once a turn follows it.
        blanked = list(messages)
        blanked[index] = Message("assistant", [""])
        rest = target.input_processor.encode_chat(blanked, open_answer=False).tokens
        start = max(1, _count_common(rest, text.tokens))
        stop = len(text.tokens) - _count_common(rest[start:][::-1], text.tokens[::-1])
        if start >= stop:
            return range(0)
        return range(start, min(stop + 1, len(text.tokens)))  # with the token that ends it

    answers = [
        position
        for index, message in enumerate(messages)
        if index and message.role == "assistant"
        for position in answer_at(index)
    ]
    if not answers:
        raise RequestError("the chat template leaves its answers out")
    return text, answers


def _count_common(first: list[int], second: list[int]) -> int:
    """The length of their common prefix."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
