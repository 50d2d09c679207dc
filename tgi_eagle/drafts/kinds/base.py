"""`DraftKind`: all that the rest of the program knows of one kind of draft."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.tree_search import Paths

if TYPE_CHECKING:
    from tgi_eagle.drafts.kinds.dflash.network import DFlashNetwork
    from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork


class Prediction(NamedTuple):
    """For each query, a guess at the token `depth + 1` places after its own."""

    depth: int
    rows: Tensor  # [queries, width]
    # From some of those rows to their logits. The loss calls it on a few at a time.
    head: Callable[[Tensor], Tensor]
    confidence: Tensor | None = None  # [queries], the logit of the chance of acceptance


Predictions = Iterable[Prediction]


class TrainingBatch(NamedTuple):
    """Its queries are tokens of the answers."""

    backend: Backend  # a differentiable one
    final_states: Tensor  # [queries, hidden_size], the target's, which chose each one
    tokens: Callable[[int], Tensor]  # [queries], the tokens that many places on
    unroll: Callable[["EagleNetwork"], Predictions]  # EAGLE-3's training-time test
    # P-EAGLE's, given the size of a block, and the token and the aux states of its masks.
    run_masks: Callable[["EagleNetwork", int, int, Tensor], Predictions]
    run_blocks: Callable[["DFlashNetwork"], Tensor]  # to [guesses, queries, hidden_size]


class DraftKind(NamedTuple):
    config: type[DraftConfig]
    # The last two arguments: the shape of every tree, if fixed, and whether to quantize weights.
    drafter: Callable[[Draft, Target, Paths | None, bool], Drafter]
    # The forward pass of training. Without one, the kind can only be served.
    predict: Callable[[Draft, Target, TrainingBatch], Predictions] | None = None
    unrolls: bool = False  # `predict` calls `TrainingBatch.unroll`
    has_anchors: bool = False  # a query costs a whole block, so a long answer's are sampled
