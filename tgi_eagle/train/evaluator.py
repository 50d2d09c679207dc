"""Measures a draft's tokens a step on held-out prompts, with the serving code."""

import torch

from tgi_eagle.core.deadline import Deadline
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.replay import Recording, replay
from tgi_eagle.engine.request import Request
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.loading.target import Target
from tgi_eagle.train.capture import private_engine
from tgi_eagle.train.corpus import Corpus

_MOST_PROMPTS = 32
_ANSWER_TOKENS = 128


class Evaluator:
    def __init__(
        self, target: Target, corpus: Corpus, aux_layer_ids: tuple[int, ...], deadline: Deadline
    ) -> None:
        """The target answers the prompts here, greedily and once."""
        self._target = target
        engine, seen = private_engine(target), set()
        answers: dict[int, tuple[Prompt, list[int]]] = {}
        stride = max(1, len(corpus.held_out) // _MOST_PROMPTS)
        for index in corpus.held_out[::stride][:_MOST_PROMPTS]:
            features = corpus.files[index]
            prompt = features.as_prompt(target, features.question_length)
            key = (features.subject, *prompt.tokens)  # several answers may share a prompt
            room = min(_ANSWER_TOKENS, engine.limits.longest - len(prompt.tokens))
            if room > 0 and key not in seen:
                seen.add(key)
                answers[engine.add(Request(prompt, room))] = (prompt, [])

        answering = deadline.share(0.5)
        while engine.has_work and not answering.has_passed:
            for output in engine.step():
                _, answer = answers[output.request_id]
                answer += [token.id for token in output.tokens]
        self.recordings = [
            Recording.make(target, prompt, answer, aux_layer_ids)
            for prompt, answer in answers.values()
            if len(answer) > 1 and not deadline.has_passed
        ]

    def tokens_per_step(self, draft: Draft, nodes: int) -> float:
        drafter = create_drafter(draft, self._target)
        return replay(self._target, drafter, self.recordings, nodes).tokens_per_step

    def coverage(self, draft: Draft) -> float:
        """The share of the answers' tokens that the draft has in its vocabulary."""
        tokens = [t for each in self.recordings for t in each.tokens[len(each.prompt.tokens) :]]
        return float(torch.isin(torch.tensor(tokens), draft.token_ids).float().mean())
