"""Measures a draft's tokens a step on held-out prompts, with the serving code."""

import time
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter

import torch

from tgi_eagle.core.deadline import Deadline
from tgi_eagle.core.options import LOOKUP
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.replay import Recording, replay
from tgi_eagle.engine.request import Request
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.lookup import LookupDrafter
from tgi_eagle.train.corpus import Corpus
from tgi_eagle.train.engines import Speculation, private_engine
from tgi_eagle.train.state_recorder import StateRecorder

_MOST_PROMPTS = 32
_ANSWER_TOKENS = 128
_PROMPT_SHARE = 0.3
_SECONDS_THAT_REPAY_A_PLANNER = 10  # it begins by timing steps


class Evaluator:
    def __init__(
        self,
        target: Target,
        corpus: Corpus,
        aux_layer_ids: tuple[int, ...],
        deadline: Deadline,
        speculation: Speculation | None = None,
    ) -> None:
        """The target answers the prompts here, greedily and once."""
        self._target = target
        self._speculation = speculation or Speculation()
        self.recordings: list[Recording] = []
        if not len(corpus.held_out) or deadline.has_passed:
            return
        if rival := self._speculation.draft:
            aux_layer_ids = tuple(dict.fromkeys(aux_layer_ids + rival.config.aux_layer_ids))
        recorder = StateRecorder(aux_layer_ids)
        is_hurried = deadline.at - time.monotonic() < _SECONDS_THAT_REPAY_A_PLANNER
        engine = private_engine(target, recorder, None if is_hurried else speculation)
        answers: dict[int, tuple[Prompt, list[int]]] = {}
        waiting = _held_out_requests(target, corpus, engine.limits.longest)
        # Prompts come one by one, and only in the first part of the time, so that none is in vain.
        admitting = deadline.share(_PROMPT_SHARE)
        while not deadline.has_passed:
            is_open = not answers or not admitting.has_passed
            if is_open and (request := next(waiting, None)):
                answers[engine.add(request)] = (request.prompt, [])
            if not engine.has_work:
                break
            for output in engine.step():
                _, answer = answers[output.request_id]
                answer += [token.id for token in output.tokens]
        for request_id, (prompt, answer) in answers.items():
            if len(answer) > 1:
                aux = recorder.take(request_id, target, prompt, answer[:-1])
                states = zip(aux_layer_ids, aux.split(target.spec.hidden_size, dim=1), strict=True)
                self.recordings.append(Recording(prompt, prompt.tokens + answer, dict(states)))

    def best_rival(self, nodes: int) -> tuple[str, float]:
        """The name and the tokens a step of the best that the user had before this run."""
        if not self.recordings:
            return "", 0.0
        drafters: dict[str, Drafter] = {LOOKUP: LookupDrafter()}
        if draft := self._speculation.draft:
            drafters[self._speculation.name] = create_drafter(draft, self._target)
        scores = {}
        for name, drafter in drafters.items():
            with suppress(ArithmeticError):  # a broken draft is no rival
                scores[name] = replay(self._target, drafter, self.recordings, nodes).tokens_per_step
        return max(scores.items(), key=itemgetter(1))

    def tokens_per_step(self, draft: Draft, nodes: int) -> float:
        drafter = create_drafter(draft, self._target)
        return replay(self._target, drafter, self.recordings, nodes).tokens_per_step

    def coverage(self, draft: Draft) -> float:
        """The share of the answers' tokens that the draft has in its vocabulary."""
        tokens = [t for each in self.recordings for t in each.tokens[len(each.prompt.tokens) :]]
        return float(torch.isin(torch.tensor(tokens), draft.token_ids).float().mean())


def _held_out_requests(target: Target, corpus: Corpus, longest: int) -> Iterator[Request]:
    seen, stride = set(), max(1, len(corpus.held_out) // _MOST_PROMPTS)
    for index in corpus.held_out[::stride][:_MOST_PROMPTS]:
        features = corpus.files[index]
        prompt = features.as_prompt(target, features.question_length)
        key = (features.subject, *prompt.tokens)  # several answers may share a prompt
        room = min(_ANSWER_TOKENS, longest - len(prompt.tokens))
        if room > 0 and key not in seen:
            seen.add(key)
            yield Request(prompt, room)
