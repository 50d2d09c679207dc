"""Writes the engine's results as protobuf messages."""

from collections.abc import Collection

from tgi_eagle.engine.request import Completion, FinishReason, Request, StepOutput, Token
from tgi_eagle.wire import eagle_pb2 as eagle
from tgi_eagle.wire import generate_pb2 as v3

_FINISH_REASONS = {
    FinishReason.LENGTH: v3.FINISH_REASON_LENGTH,
    FinishReason.EOS_TOKEN: v3.FINISH_REASON_EOS_TOKEN,
    FinishReason.STOP_SEQUENCE: v3.FINISH_REASON_STOP_SEQUENCE,
}


def write_generation(request_id: int, request: Request, output: StepOutput) -> v3.Generation:
    """For a request that has not failed."""
    generation = v3.Generation(request_id=request_id, tokens=_tokens(output.tokens))
    if request.top_n_tokens:
        generation.top_tokens.extend(_tokens(token.top) for token in output.tokens)
    if output.scored_prompt:
        generation.prefill_tokens.CopyFrom(_tokens(output.scored_prompt))
        if request.prompt_top_n_tokens:
            generation.top_tokens.extend(_tokens(token.top) for token in output.scored_prompt)
    if completion := output.completion:
        ending = generation.generated_text
        ending.text, ending.generated_tokens = completion.text, len(completion.tokens)
        ending.finish_reason = _FINISH_REASONS[completion.finish_reason]
        if request.sampling.samples:
            ending.seed = request.sampling.seed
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


def write_report(completion: Completion) -> eagle.Report:
    return eagle.Report(
        error=completion.error or "",
        steps=completion.stats.steps,
        drafted=completion.stats.drafted,
        accepted=completion.stats.accepted,
        cached_tokens=completion.reused_prompt_tokens,
    )


def _tokens(tokens: Collection[Token]) -> v3.Tokens:
    return v3.Tokens(
        ids=[token.id for token in tokens],
        logprobs=[token.logprob for token in tokens],
        texts=[token.text for token in tokens],
        is_special=[token.special for token in tokens],
    )
