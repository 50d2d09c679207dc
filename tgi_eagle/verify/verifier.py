"""What `tgi-eagle verify` runs and prints."""

import shlex
from collections import Counter
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from tgi_eagle.core.errors import RequestError, SetupError, one_line
from tgi_eagle.core.options import LOOKUP, SELF_DRAFT, USUAL_SPECULATE, ModelOptions
from tgi_eagle.drafts.kinds.transformer import TransformerConfig
from tgi_eagle.drafts.overrides import parse_overrides, spell_override
from tgi_eagle.engine.builder import build_engine, open_draft, open_target, resolved
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.replay import Recording
from tgi_eagle.engine.request import Request, Token
from tgi_eagle.inputs.dataset.rows import Row
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.verify.baseline import Baseline
from tgi_eagle.verify.config_variants import candidate_aux_layer_ids, rank_variants
from tgi_eagle.verify.divergence import TOP_TOKENS, Divergence

# How far apart two logits may be for a precision's rounding to swap them.
_TIES = {"float32": 2e-3, "int16": 0.03, "float16": 0.06, "bfloat16": 0.5, "int8": 1.5}
_TIES |= {"fp8": 2.5, "int4": 8.0}  # as `--quantize` rounds; the baseline has a checkpoint's codes
_SHOWN_VARIANTS = 8

Mark = Literal["identical", "rounding tie", "wrong"]
_MARKS: tuple[Mark, ...] = ("identical", "rounding tie", "wrong")


class Verdict(NamedTuple):
    mark: Mark
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.mark} ({self.detail})" if self.detail else self.mark


class Verifier:
    def __init__(self, options: ModelOptions, max_new_tokens: int) -> None:
        self._options = options = replace(resolved(options), prefix_caching=False)
        self._max_new_tokens = max_new_tokens
        self.target = target = open_target(options)
        self._draft = open_draft(options, target)
        self._engine = build_engine(options, target, self._draft)
        self._plain = build_engine(options.without_draft(), target, None)
        self._answers: list[tuple[Prompt, list[int]]] = []
        self._divergence = Divergence()
        backend = target.backend
        try:
            self._baseline = Baseline(options, backend.device, backend.dtype)
        except Exception as error:  # it may lack memory, or a processor's files
            raise SetupError(f"transformers cannot run this model: {one_line(error)}") from error

    @property
    def draft_is_foreign(self) -> bool:
        draft = self._draft
        return bool(draft and isinstance(draft.config, TransformerConfig) and draft.assumptions)

    def check_answers(self, rows: list[Row]) -> bool:
        """Prints a line for each, and returns whether none was wrong."""
        marks: Counter[Mark] = Counter()
        for row in rows:
            try:
                verdicts = self._check(row)
            except RequestError as error:
                raise SetupError(f"{row.location}: {error}") from error
            marks[max((verdict.mark for verdict in verdicts.values()), key=_MARKS.index)] += 1
            said = (f"{way} {verdict}" for way, verdict in verdicts.items())
            print(f"{row.location}: {', '.join(said)}", flush=True)
        print(f"\nAgainst transformers: {', '.join(f'{marks[m]} {m}' for m in _MARKS)}")
        if self._divergence.tokens:
            theirs = str(self.target.backend.dtype).removeprefix("torch.")
            print(f"Our {self.target.precision.name} against its {theirs}: {self._divergence}")
        if (name := self.target.precision.quantize) in _TIES:
            print(
                f"--quantize {name} changes answers, so a logit up to {_TIES[name]} below the best "
                "counts as a tie. Go by the error."
            )
        return not marks["wrong"]

    def report_speculation(self) -> None:
        engine, draft = self._engine, self._draft
        if not engine.limits.speculate:
            return
        if engine.head.failures:
            print(f"The draft failed {engine.head.failures} times")
        totals = engine.statistics
        for name, counts in (("Image", totals.image_trees), ("Text", totals.text_trees)):
            if counts.by_accepted:
                depths = range(1, max(1, *counts.by_accepted) + 1)
                reach = ", ".join(f"{depth}: {counts.reach(depth):.0%}" for depth in depths)
                print(
                    f"{name} rows: {counts.tokens_per_step:.2f} tokens a step;",
                    f"accepted at depth {reach}",
                )
        if engine.draft_name != LOOKUP and self._options.speculate is None:
            named = f"--draft {SELF_DRAFT} " if engine.draft_name == SELF_DRAFT else ""
            print(f"That includes lookup's guesses; {named}--speculate N measures the draft alone")
        if draft is not None:
            tokens = torch.tensor([token for _, answer in self._answers for token in answer])
            covered = torch.isin(tokens, draft.token_ids).float().mean()
            print(f"The draft's vocabulary covers {covered:.1%} of the answers' tokens")
            for assumption in draft.assumptions:
                print(f"Assumed: {assumption}")

    def report_variants(self) -> None:
        draft = self._draft
        if draft is None or not isinstance(draft.config, TransformerConfig):
            raise SetupError("--readings applies to EAGLE and block drafts only")
        aux_layer_ids = candidate_aux_layer_ids(draft.config)
        recordings = [Recording.make(self.target, *pair, aux_layer_ids) for pair in self._answers]
        nodes = self._options.speculate or USUAL_SPECULATE
        try:
            best, tried = rank_variants(self.target, draft, recordings, nodes)
        except ArithmeticError as error:
            raise SetupError(str(error)) from error
        print(f"\nReadings of this {draft.layout} draft, by tokens a step:")
        for rank, (changes, tokens_per_step) in enumerate(tried):
            if rank < _SHOWN_VARIANTS or not changes:
                print(f"  {tokens_per_step:.2f}  {' '.join(_spelt(changes)) or 'as loaded'}")
        if best.changes:
            settings = _spelt(parse_overrides(self._options.draft_override) | best.changes)
            print("Use:", *(f"--draft-override {shlex.quote(each)}" for each in settings))
        else:
            print("No other reading is clearly better.")

    def _check(self, row: Row) -> dict[str, Verdict]:
        messages = row.read_question()
        prompt = self.target.input_processor.encode_chat(messages)
        inputs = self._baseline.inputs(messages)
        request = Request(prompt, self._max_new_tokens, top_n_tokens=TOP_TOKENS)
        plain = _answer(self._plain, request)
        self._answers.append((prompt, _ids(plain)))
        verdicts = {"plain": self._compare(inputs, prompt, plain, self._divergence)}
        if self._engine.limits.speculate:
            drafted = _answer(self._engine, request)
            if _ids(drafted) == _ids(plain):
                verdicts["speculative"] = verdicts["plain"]
            elif self.target.backend.batch_invariant:
                verdicts["speculative"] = Verdict("wrong", "it differs from plain decoding")
            else:
                verdicts["speculative"] = self._compare(inputs, prompt, drafted, Divergence())
        return verdicts

    def _compare(
        self, inputs: Any, prompt: Prompt, answer: list[Token], divergence: Divergence
    ) -> Verdict:
        if inputs["input_ids"][0].tolist() != prompt.tokens:
            return Verdict("wrong", "the prompt's tokens differ")
        logprobs = self._baseline.logprobs(inputs, _ids(answer))
        if len(logprobs) < len(answer):
            return Verdict("wrong", f"it goes on after token {len(logprobs)}")
        divergence.add(answer, logprobs)
        shortfalls = _shortfalls(logprobs, _ids(answer))
        worst = max(shortfalls)
        if worst:
            detail = f"token {shortfalls.index(worst) + 1} is {worst:.2g} below the best logit"
            precision = self.target.precision
            is_tie = worst <= _TIES[precision.quantize or precision.arithmetic]
            return Verdict("rounding tie" if is_tie else "wrong", detail)
        return Verdict("identical")


def _answer(engine: Engine, request: Request) -> list[Token]:
    (completion,) = engine.generate([request])
    if completion.error:
        raise RequestError(completion.error)
    return completion.tokens


def _ids(tokens: list[Token]) -> list[int]:
    return [token.id for token in tokens]


def _shortfalls(logprobs: torch.Tensor, answer: list[int]) -> list[float]:
    """For each token, how far it is below the best."""
    return (logprobs.amax(1) - logprobs[range(len(answer)), answer]).tolist()


def _spelt(changes: dict[str, Any]) -> list[str]:
    return [spell_override(name, value) for name, value in changes.items()]
