"""Converts between the router's values and protobuf messages."""

import hashlib
import json
import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from router_adapter.errors import InvalidRequestError
from router_adapter.jobs import FinishReason, Job, Part, Token
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

FINISH_REASONS: dict[int, FinishReason] = {
    v3.FINISH_REASON_LENGTH: "length",
    v3.FINISH_REASON_EOS_TOKEN: "eos_token",
    v3.FINISH_REASON_STOP_SEQUENCE: "stop_sequence",
}
_GRAMMAR_TYPES = {"json": v3.GRAMMAR_TYPE_JSON, "regex": v3.GRAMMAR_TYPE_REGEX}
_SMALLEST_FLOAT32 = 1.2e-38


@contextmanager
def _unwritable_is_invalid() -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InvalidRequestError(
            "the text is not valid Unicode: it has a lone surrogate"
        ) from error
    except RecursionError as error:
        raise InvalidRequestError("a JSON value is nested too deeply") from error
    except ValueError as error:
        raise InvalidRequestError(f"a parameter is out of range: {error}") from error


def to_json(value: Any) -> str:
    with _unwritable_is_invalid():
        return json.dumps(value, ensure_ascii=False, allow_nan=False)


def write_check(job: Job) -> eagle.CheckRequest:
    with _unwritable_is_invalid():
        return eagle.CheckRequest(
            request=_request(job),
            messages=[
                eagle.ChatMessage(role=m.role, content=_input(m.parts), extra_json=to_json(m.extra))
                for m in job.messages
            ],
            tools_json=to_json(job.tools or None),
            options=eagle.Options(
                speculate=job.speculate,
                answer_count_penalty=job.answer_count_penalty,
                answer_presence_penalty=job.answer_presence_penalty,
                lark_grammar=job.grammar is not None and job.grammar.notation == "lark",
            ),
        )


def write_choice(checked: v3.Request, request_id: int, choice: int) -> v3.Request:
    """The first choice keeps the request's seed, and the others derive theirs from it."""
    request = v3.Request()
    request.CopyFrom(checked)
    request.id = request_id
    if choice:
        digest = hashlib.sha256(f"{checked.parameters.seed}/{choice}".encode()).digest()
        request.parameters.seed = int.from_bytes(digest[:8])
    return request


def _request(job: Job) -> v3.Request:
    for name in ("temperature", "top_p", "typical_p", "repetition_penalty"):
        if not getattr(job, name) >= _SMALLEST_FLOAT32:  # on the wire, zero means "not set"
            raise InvalidRequestError(f"`{name}` must be above 0, not {getattr(job, name)}")
    notation, grammar = job.grammar or ("", "")
    return v3.Request(
        input_chunks=_input(job.prompt),
        add_special_tokens=True,
        truncate=job.truncate or 0,
        top_n_tokens=job.top_n_tokens,
        prefill_logprobs=job.prompt_logprobs,
        adapter_id=job.adapter,
        parameters=v3.NextTokenChooserParameters(
            do_sample=job.do_sample,
            seed=secrets.randbits(64) if job.seed is None else job.seed,
            temperature=job.temperature,
            top_k=job.top_k,
            top_p=job.top_p,
            typical_p=job.typical_p,
            repetition_penalty=job.repetition_penalty,
            frequency_penalty=job.frequency_penalty,
            watermark=job.watermark,
            grammar=grammar,
            grammar_type=_GRAMMAR_TYPES.get(notation, v3.GRAMMAR_TYPE_NONE),
        ),
        stopping_parameters=v3.StoppingCriteriaParameters(
            max_new_tokens=job.max_new_tokens or 0,
            stop_sequences=job.stop,
            ignore_eos_token=job.ignore_eos,
        ),
    )


def _input(parts: Sequence[Part]) -> v3.Input:
    content = v3.Input()
    for part in parts:
        if isinstance(part, str):
            content.chunks.add(text=part)
        else:
            assert isinstance(part, bytes)
            content.chunks.add(image=v3.Image(data=part))
    return content


def read_generated(generation: v3.Generation) -> list[Token]:
    tokens = read_tokens(generation.tokens, drafted=len(generation.tokens.ids) - 1)
    for index, top in enumerate(generation.top_tokens):
        tokens[index] = replace(tokens[index], top=read_tokens(top))
    return tokens


def read_tokens(tokens: v3.Tokens, drafted: int = 0) -> list[Token]:
    rows = zip(tokens.ids, tokens.texts, tokens.logprobs, tokens.is_special, strict=True)
    return [
        Token(token, text, logprob if math.isfinite(logprob) else None, special, index < drafted)
        for index, (token, text, logprob, special) in enumerate(rows)
    ]
