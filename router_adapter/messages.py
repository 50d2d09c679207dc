"""Converts between the router's values and protobuf messages."""

import hashlib
import json
import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from router_adapter.errors import InvalidRequestError
from router_adapter.jobs import ContentPart, FinishReason, Job, Sampling, Token, VideoFile
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3
from tgi_eagle.wire.transport import VIDEO_MIMETYPE

FINISH_REASONS: dict[int, FinishReason] = {
    v3.FINISH_REASON_LENGTH: "length",
    v3.FINISH_REASON_EOS_TOKEN: "eos_token",
    v3.FINISH_REASON_STOP_SEQUENCE: "stop_sequence",
}
_GRAMMAR_TYPES = {"json": v3.GRAMMAR_TYPE_JSON, "regex": v3.GRAMMAR_TYPE_REGEX}
_CHAT_ENDINGS = {
    "new_turn": eagle.CHAT_ENDING_NEW_TURN,
    "open": eagle.CHAT_ENDING_OPEN,
    "closed": eagle.CHAT_ENDING_CLOSED,
}
_LAST_FIELD_OF_REVISION_0 = 4  # in CheckRequest and in Options
_SMALLEST_FLOAT32 = 1.2e-38
_LARGEST_FLOAT32 = 3.4e38
_PROTOCOL_NAMES = {  # of the sampling options that the protocol calls otherwise
    "tgi_frequency_penalty": "frequency_penalty",
    "frequency_penalty": "answer_count_penalty",
    "presence_penalty": "answer_presence_penalty",
}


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
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()  # fails for a lone surrogate
    return text


class Checked(NamedTuple):
    """A job that the shard has measured and accepted."""

    request: v3.Request  # its videos have their places, and no data
    videos: Sequence[VideoFile]
    options: eagle.Options
    prompt_tokens: int
    prompt_text: str
    wants_no_answer: bool  # a shard always makes one token, which is then dropped
    has_grammar: bool
    size_bytes: int  # roughly


def write_check(job: Job, shard_revision: int) -> eagle.CheckRequest:
    _check_float32_range(job.sampling)
    variables = job.template_variables
    with _unwritable_is_invalid():
        check = eagle.CheckRequest(
            request=_request(job),
            tools_json=to_json(job.tools or None),
            chat_ending=_CHAT_ENDINGS[job.chat_ending],
            template_variables_json=to_json(variables) if variables else "",
            options=_options(job),
        )
        _add_sampling(check, job.sampling)
        # In place, since each constructor would copy the images once more.
        _add_parts(check.request.input_chunks, job.prompt)
        for message in job.messages:
            written = check.messages.add(role=message.role, extra_json=to_json(message.extra))
            _add_parts(written.content, message.parts)
    if shard_revision == 0:
        for field, _ in (*check.ListFields(), *check.options.ListFields()):
            if field.number > _LAST_FIELD_OF_REVISION_0:
                raise InvalidRequestError(f"`{field.name}` needs a newer shard")
    check.options.no_store = not job.store  # a shard that does not know it does not learn
    return check


def read_checked(job: Job, check: eagle.CheckRequest, response: eagle.CheckResponse) -> Checked:
    options = eagle.Options()
    options.CopyFrom(check.options)  # a part of the check would keep its images in memory
    options.prepared_id = response.prepared_id
    images = sum(len(part) for part in job.parts if isinstance(part, bytes))
    videos = sum(video.size_bytes for video in job.videos)
    text = job.characters + len(check.tools_json) + len(job.grammar.source if job.grammar else "")
    return Checked(
        response.request,
        job.videos,
        options,
        response.prompt_tokens,
        response.prompt_text,
        wants_no_answer=job.max_new_tokens == 0,
        has_grammar=job.grammar is not None,
        size_bytes=images + videos + text + options.ByteSize(),
    )


def add_videos(request: v3.Request, videos: Sequence[VideoFile]) -> None:
    """Fills the places that Check left empty, for a shard that must prepare the prompt again."""
    chunks = request.input_chunks.chunks
    places = [chunk.image for chunk in chunks if chunk.image.mimetype == VIDEO_MIMETYPE]
    for place, video in zip(places, videos, strict=True):
        _write_video(place, video)


def choice_seed(seed: int, choice: int) -> int:
    """The first choice keeps the request's seed, and the others derive theirs from it."""
    digest = hashlib.sha256(f"{seed}/{choice}".encode()).digest()
    return int.from_bytes(digest[:8]) if choice else seed


def _options(job: Job) -> eagle.Options:
    return eagle.Options(
        speculate=job.speculate,
        lark_grammar=job.grammar is not None and job.grammar.notation == "lark",
        min_tokens=job.min_tokens,
        stop_token_ids=job.stop_token_ids,
        keep_special_tokens=not job.skip_special_tokens,
        prompt_token_ids=job.token_ids,
        prompt_top_tokens=job.prompt_top_tokens,
    )


def _request(job: Job) -> v3.Request:
    if job.max_new_tokens == 0 and job.min_tokens:
        raise InvalidRequestError(f"`min_tokens` is {job.min_tokens}, and the answer may have 0")
    notation, grammar = job.grammar or ("", "")
    return v3.Request(
        add_special_tokens=job.add_special_tokens,
        truncate=job.truncate or 0,
        top_n_tokens=job.top_n_tokens,
        prefill_logprobs=job.prompt_logprobs,
        adapter_id=job.adapter,
        parameters=v3.NextTokenChooserParameters(
            grammar=grammar,
            grammar_type=_GRAMMAR_TYPES.get(notation, v3.GRAMMAR_TYPE_NONE),
        ),
        stopping_parameters=v3.StoppingCriteriaParameters(
            max_new_tokens=0 if job.max_new_tokens is None else max(job.max_new_tokens, 1),
            stop_sequences=job.stop,
            ignore_eos_token=job.ignore_eos,
        ),
    )


def _check_float32_range(sampling: Sampling) -> None:
    """On the wire a smaller value would be zero, which means "not set", and a larger infinite."""
    for name in ("temperature", "top_p", "typical_p", "repetition_penalty"):
        value = getattr(sampling, name)
        if not value >= _SMALLEST_FLOAT32:
            raise InvalidRequestError(f"`{name}` must be at least {_SMALLEST_FLOAT32}, not {value}")
        if value > _LARGEST_FLOAT32:
            raise InvalidRequestError(f"`{name}` must be at most {_LARGEST_FLOAT32}, not {value}")


def _add_sampling(check: eagle.CheckRequest, sampling: Sampling) -> None:
    """Each option goes to TGI's message if that has a field for it, and otherwise to ours."""
    if sampling.seed is None:
        sampling = replace(sampling, seed=secrets.randbits(64))
    for option, value in vars(sampling).items():
        name = _PROTOCOL_NAMES.get(option, option)
        if name in v3.NextTokenChooserParameters.DESCRIPTOR.fields_by_name:
            check.request.parameters.MergeFrom(v3.NextTokenChooserParameters(**{name: value}))
        else:
            check.options.MergeFrom(eagle.Options(**{name: value}))


def _add_parts(content: v3.Input, parts: Sequence[ContentPart]) -> None:
    for part in parts:
        if isinstance(part, str):
            content.chunks.add(text=part)
        elif isinstance(part, VideoFile):
            _write_video(content.chunks.add().image, part)
        else:
            assert isinstance(part, bytes)
            content.chunks.add().image.data = part


def _write_video(chunk: v3.Image, video: VideoFile) -> None:
    message = eagle.Video(fps=video.fps or 0, max_frames=video.max_frames or 0)
    if isinstance(video.content, bytes):
        message.file = video.content
    else:
        message.frames.extend(video.content)
    chunk.mimetype, chunk.data = VIDEO_MIMETYPE, message.SerializeToString()


def read_generated(generation: v3.Generation) -> list[Token]:
    count = len(generation.tokens.ids)
    return list(_read_tokens(generation.tokens, generation.top_tokens[:count], drafted=count - 1))


class ScoredPrompt:
    """A prompt's tokens. They may be millions, so they are read only by who writes the reply."""

    def __init__(self, generation: v3.Generation) -> None:
        self._generation = generation

    def __iter__(self) -> Iterator[Token]:
        generation = self._generation
        tops = islice(generation.top_tokens, len(generation.tokens.ids), None)
        return _read_tokens(generation.prefill_tokens, tops)


def _read_tokens(
    tokens: v3.Tokens, tops: Iterable[v3.Tokens] = (), drafted: int = 0
) -> Iterator[Token]:
    rows = zip(tokens.ids, tokens.texts, tokens.logprobs, tokens.is_special, strict=True)
    for index, ((token, text, logprob, special), top) in enumerate(zip_longest(rows, tops)):
        yield Token(
            token,
            text,
            logprob if math.isfinite(logprob) else None,
            special,
            drafted=index < drafted,
            top=() if top is None else list(_read_tokens(top)),
        )
