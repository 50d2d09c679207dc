"""A draft's loss on some samples, with its logits made and dropped a few rows at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import KINDS
from tgi_eagle.drafts.kinds.base import Prediction, TrainingBatch
from tgi_eagle.loading.target import Target
from tgi_eagle.train.answers import Answers
from tgi_eagle.train.blocks import run_blocks
from tgi_eagle.train.features import Features
from tgi_eagle.train.losses import LOSSES
from tgi_eagle.train.settings import TrainSettings
from tgi_eagle.train.unroll import run_masks, unroll

# Logits in one piece. A GPU needs larger ones to keep busy.
PIECE_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 25}


class Objective:
    def __init__(
        self,
        start: Draft,
        target: Target,
        settings: TrainSettings,
        context_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        """The ranks of `context_group` get the same samples, and each counts its share of rows."""
        self._kind = kind = KINDS[start.config.kind]
        if kind.predict is None:
            raise SetupError(f"a draft of kind {start.config.kind} can be served, but not trained")
        self._start, self._target, self._settings = replace(start, tensors={}), target, settings
        self._context_group = context_group
        self._backend = ReferenceBackend(target.backend.device)
        self.teacher_head = target.read_head(start.token_ids).to(self._backend.device).float()

    def __call__(
        self,
        tensors: Mapping[str, Tensor],
        samples: Sequence[Features],
        update: int,
        backend: Backend | None = None,
    ) -> Tensor:
        """Summed over the rows, and averaged over the depths by their decaying weights."""
        settings = self._settings
        samples = samples or [self._blank_sample()]
        answers = Answers.of(samples, self._backend.device, self._context_group)
        if self._kind.has_anchors:
            answers = answers.at_most(settings.anchors, [settings.seed, update])
        predictions = self.predict(tensors, answers, update, backend)
        weights = [tensor for tensor in tensors.values() if tensor.requires_grad]
        total = sum(settings.loss_decay**each.depth for each in predictions)
        return self._loss(predictions, answers, weights) / total

    def predict(
        self,
        tensors: Mapping[str, Tensor],
        answers: Answers,
        update: int = 0,
        backend: Backend | None = None,
    ) -> list[Prediction]:
        settings = self._settings

        def takes_true_state(step: int) -> Tensor:
            draws = answers.draw([settings.seed, update, step], lambda random, n: random.random(n))
            return (draws < settings.mix_hidden_states).to(answers.device)

        mixing = takes_true_state if settings.mix_hidden_states else None
        batch = TrainingBatch(
            backend=backend or self._backend,
            final_states=answers.final_states(answers.rows),
            tokens=answers.tokens,
            unroll=partial(unroll, answers, steps=settings.unroll_steps, takes_true_state=mixing),
            run_masks=partial(run_masks, answers),
            run_blocks=partial(run_blocks, answers),
        )
        assert self._kind.predict is not None
        draft = replace(self._start, tensors=dict(tensors))
        return list(self._kind.predict(draft, self._target, batch))

    def _blank_sample(self) -> Features:
        """It has no answer. A rank without a sample runs it, to keep in step with the others."""
        config, tokens = self._start.config, torch.zeros(2, dtype=torch.int64)
        final = torch.zeros(len(tokens), config.target_hidden_size)
        return Features(
            tokens=tokens,
            rotary_positions=tokens.expand(3, -1),
            answer_positions=tokens[:0],
            image_positions=tokens[:0],
            image_embeddings=final[:0],
            aux=final.repeat(1, len(config.aux_layer_ids)),
            final=final,
            subject="0",
        )

    def _loss(
        self, predictions: list[Prediction], answers: Answers, weights: list[Tensor]
    ) -> Tensor:
        """Each piece is differentiated at once, as far back as the head's inputs."""
        device, settings = answers.device, self._settings
        loss, rest = torch.zeros((), device=device), torch.zeros((), device=device)
        row_gradients = [torch.zeros_like(each.rows) for each in predictions]
        head_gradients: dict[Tensor, Tensor] = {}
        size = max(1, PIECE_LOGITS[device.type] // len(self.teacher_head))
        for start in range(0, len(answers.rows), size):
            piece = slice(start, start + size)
            wanted = torch.stack([answers.ahead(each.depth)[piece] for each in predictions])
            teaching_rows, places = wanted.unique(return_inverse=True)
            teachers = self._teachers(answers.final_states(teaching_rows, after=True))
            for each, own, row_gradient in zip(predictions, places, row_gradients, strict=True):
                rows = each.rows[piece].detach().requires_grad_()
                logits, teacher = each.head(rows), teachers[own.to(device)]
                counts = answers.shares[piece] * (answers.room[piece] >= each.depth)
                counts = counts.to(device) * settings.loss_decay**each.depth
                if each.confidence is not None:
                    rest = rest + _confidence_loss(each.confidence[piece], logits, teacher, counts)
                part = (LOSSES[settings.loss](logits, teacher) * counts).sum()
                row_gradient[piece], *found = torch.autograd.grad(
                    part, [rows, *weights], allow_unused=True
                )
                for weight, gradient in zip(weights, found, strict=True):
                    if gradient is not None:
                        earlier = head_gradients.get(weight)
                        head_gradients[weight] = gradient if earlier is None else earlier + gradient
                loss += part.detach()

        # This has the gradients that were found, and the loss takes only those from it.
        known = [*zip((each.rows for each in predictions), row_gradients, strict=True)]
        for value, gradient in [*known, *head_gradients.items()]:
            rest = rest + (value * gradient).sum()
        return loss + (rest - rest.detach())

    def _teachers(self, final_states: Tensor) -> Tensor:
        """The target's probabilities `[rows, draft vocab]`."""
        logits = (final_states @ self.teacher_head.T).float()
        return self._target.decoder.capped(logits).softmax(1)


def _confidence_loss(confidence: Tensor, logits: Tensor, teacher: Tensor, counts: Tensor) -> Tensor:
    """It should be the logit of the chance that a token sampled from the draft is accepted."""
    overlap = logits.detach().softmax(1, dtype=teacher.dtype).clamp_(max=teacher).sum(1)
    return functional.binary_cross_entropy_with_logits(
        confidence.float(), overlap, counts, reduction="sum"
    )
