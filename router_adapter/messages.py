"""Converts between the router's values and protobuf messages."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from router_adapter.errors import InvalidRequestError
from router_adapter.jobs import Ending, FinishReason, Job, Part, Speculation, Token
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

_FINISH_REASONS: dict[int, FinishReason] = {
    v3.FINISH_REASON_LENGTH: "length",
    v3.FINISH_REASON_EOS_TOKEN: "eos_token",
    v3.FINISH_REASON_STOP_SEQUENCE: "stop_sequence",
}
_SMALLEST_FLOAT32 = 1.2e-38


def write_check(job: Job, request_id: int) -> eagle.CheckRequest:
    try:
        return eagle.CheckRequest(
            request=_request(job, request_id),
            messages=[
                eagle.ChatMessage(role=role, content=_input(parts)) for role, parts in job.messages
            ],
            options=eagle.Options(
                speculate=job.speculate,
                answer_count_penalty=job.answer_count_penalty,
                answer_presence_penalty=job.answer_presence_penalty,
            ),
        )
    except UnicodeError as error:
        raise InvalidRequestError(
            "the text is not valid Unicode: it has a lone surrogate"
        ) from error
    except ValueError as error:
        raise InvalidRequestError(f"a parameter is out of range: {error}") from error


def _request(job: Job, request_id: int) -> v3.Request:
    for name in ("temperature", "top_p", "typical_p", "repetition_penalty"):
        if not getattr(job, name) >= _SMALLEST_FLOAT32:  # on the wire, zero means "not set"
            raise InvalidRequestError(f"`{name}` must be above 0, not {getattr(job, name)}")
    return v3.Request(
        id=request_id,
        input_chunks=_input(job.prompt),
        add_special_tokens=True,
        truncate=job.truncate or 0,
        top_n_tokens=job.top_n_tokens,
        parameters=v3.NextTokenChooserParameters(
            do_sample=job.do_sample,
            seed=secrets.randbits(64) if job.seed is None else job.seed,
            temperature=job.temperature,
            top_k=job.top_k,
            top_p=job.top_p,
            typical_p=job.typical_p,
            repetition_penalty=job.repetition_penalty,
            frequency_penalty=job.frequency_penalty,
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
            content.chunks.add(image=v3.Image(data=part))
    return content


def read_tokens(generation: v3.Generation) -> list[Token]:
    *accepted, last = _tokens(generation.tokens)
    tokens = [*(replace(token, drafted=True) for token in accepted), last]
    for index, top in enumerate(generation.top_tokens):
        tokens[index] = replace(tokens[index], top=_tokens(top))
    return tokens


def read_ending(
    whole: v3.GeneratedText, report: eagle.Report, prompt_tokens: int, characters_sent: int
) -> Ending:
    return Ending(
        text=whole.text,
        unsent=whole.text[characters_sent:],
        reason=_FINISH_REASONS[whole.finish_reason],
        prompt_tokens=prompt_tokens,
        generated_tokens=whole.generated_tokens,
        seed=whole.seed if whole.HasField("seed") else None,
        speculation=Speculation(report.steps, report.drafted, report.accepted),
    )


def _tokens(tokens: v3.Tokens) -> list[Token]:
    columns = (tokens.ids, tokens.texts, tokens.logprobs, tokens.is_special)
    return [Token(*fields) for fields in zip(*columns, strict=True)]
