"""Writes the engine's results as protobuf messages."""

from collections.abc import Collection

from tgi_eagle.engine.request import FinishReason, Token
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.wire import generate_pb2 as v3

_FINISH_REASONS = {
    FinishReason.LENGTH: v3.FINISH_REASON_LENGTH,
    FinishReason.EOS_TOKEN: v3.FINISH_REASON_EOS_TOKEN,
    FinishReason.STOP_SEQUENCE: v3.FINISH_REASON_STOP_SEQUENCE,
}


def write_generation(request_id: int, sequence: Sequence, first: int) -> v3.Generation:
    """The answer's tokens from number `first` on, of a sequence that has not failed."""
    tokens = sequence.answer[first:]
    generation = v3.Generation(request_id=request_id, tokens=_tokens(tokens))
    if sequence.request.top_n_tokens:
        generation.top_tokens.extend(_tokens(token.top) for token in tokens)
    if first == 0 and sequence.request.prompt_logprobs:
        prompt = sequence.scored_prompt()
        generation.prefill_tokens.CopyFrom(_tokens(prompt))
        if sequence.request.prompt_top_n_tokens:
            generation.top_tokens.extend(_tokens(token.top) for token in prompt)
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
