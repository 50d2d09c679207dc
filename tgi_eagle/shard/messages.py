"""Converts between protobuf messages and the engine's values."""

from collections.abc import Collection, Iterable

from tgi_eagle.core.chat import Message
from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.request import FinishReason, Request, SamplingOptions, Token
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.shims.prompter import Prompter
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

_FINISH_REASONS = {
    FinishReason.LENGTH: v3.FINISH_REASON_LENGTH,
    FinishReason.EOS_TOKEN: v3.FINISH_REASON_EOS_TOKEN,
    FinishReason.STOP_SEQUENCE: v3.FINISH_REASON_STOP_SEQUENCE,
}


def read_request(message: v3.Request, options: eagle.Options, prompter: Prompter) -> Request:
    chooser, stopping = message.parameters, message.stopping_parameters
    for name, asked in (
        ("grammar", chooser.grammar),
        ("watermark", chooser.watermark),
        ("prefill_logprobs", message.prefill_logprobs),
    ):
        if asked:
            raise RequestError(f"`{name}` is not supported")
    sampling = SamplingOptions(
        do_sample=chooser.do_sample,
        seed=chooser.seed,
        temperature=chooser.temperature or 1.0,
        top_k=chooser.top_k,
        top_p=chooser.top_p or 1.0,
        typical_p=chooser.typical_p or 1.0,
        repetition_penalty=chooser.repetition_penalty or 1.0,
        frequency_penalty=chooser.frequency_penalty,
        answer_count_penalty=options.answer_count_penalty,
        answer_presence_penalty=options.answer_presence_penalty,
    )
    # `adapter_id` is not read: TGI sends a chat's `model` there, and means the base model by any
    # name that is not a loaded adapter's.
    parts = _parts(message.input_chunks) or [message.inputs]
    return Request(
        prompter.encode(parts, message.add_special_tokens, message.truncate or None),
        max_new_tokens=stopping.max_new_tokens,
        sampling=sampling,
        stop_sequences=tuple(stopping.stop_sequences),
        ignore_eos=stopping.ignore_eos_token,
        top_n_tokens=message.top_n_tokens,
        speculate=options.speculate if options.HasField("speculate") else None,
    )


def render_chat(messages: Iterable[eagle.ChatMessage], prompter: Prompter) -> v3.Input:
    parts = prompter.render_chat([Message(m.role, _parts(m.content)) for m in messages])
    return v3.Input(
        chunks=[
            v3.InputChunk(text=p) if isinstance(p, str) else v3.InputChunk(image=v3.Image(data=p))
            for p in parts
        ]
    )


def _parts(content: v3.Input) -> list[str | bytes]:
    return [chunk.image.data if chunk.HasField("image") else chunk.text for chunk in content.chunks]


def write_generation(request_id: int, sequence: Sequence, first: int) -> v3.Generation:
    """The answer's tokens from number `first` on, of a sequence that has not failed."""
    tokens = sequence.answer[first:]
    generation = v3.Generation(request_id=request_id, tokens=_tokens(tokens))
    if sequence.request.top_n_tokens:
        generation.top_tokens.extend(_tokens(token.top) for token in tokens)
    if sequence.finish_reason:
        ending = generation.generated_text
        ending.text, ending.generated_tokens = sequence.text, len(sequence.answer)
        ending.finish_reason = _FINISH_REASONS[sequence.finish_reason]
        if sequence.request.sampling.samples:
            ending.seed = sequence.request.sampling.seed
    return generation


def write_failure(request_id: int, eos_token_id: int, sent: Collection[Token]) -> v3.Generation:
    """Ends one request in the only way that TGI's router lets pass: as if the model had."""
    return v3.Generation(
        request_id=request_id,
        tokens=_tokens([Token(eos_token_id, 0.0, "", special=True)]),
        generated_text=v3.GeneratedText(
            text="".join(token.text for token in sent if not token.special),
            generated_tokens=len(sent) + 1,
            finish_reason=v3.FINISH_REASON_EOS_TOKEN,
        ),
    )


def write_cached_batch(batch_id: int, sequences: dict[int, Sequence]) -> v3.CachedBatch:
    requests = [sequence.request for sequence in sequences.values()]
    return v3.CachedBatch(
        id=batch_id,
        request_ids=sequences,
        size=len(sequences),
        max_tokens=sum(len(request.prompt.tokens) + request.max_new_tokens for request in requests),
        current_tokens=sum(sequence.uncached for sequence in sequences.values()),
    )


def _tokens(tokens: Collection[Token]) -> v3.Tokens:
    return v3.Tokens(
        ids=[token.id for token in tokens],
        logprobs=[token.logprob for token in tokens],
        texts=[token.text for token in tokens],
        is_special=[token.special for token in tokens],
    )
