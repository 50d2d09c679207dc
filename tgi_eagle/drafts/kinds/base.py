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
    from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork

# Each is a depth d, and logits [answer rows, draft vocab] for the token d + 1 places after a row's.
Predictions = Iterable[tuple[int, Tensor]]


class TrainingBatch(NamedTuple):
    backend: Backend  # a differentiable one
    final_states: Tensor  # [answer rows, hidden_size], the target's, which chose each row's token
    unroll: Callable[["EagleNetwork"], Predictions]  # EAGLE-3's training-time test


class DraftKind(NamedTuple):
    config: type[DraftConfig]
    # The last two arguments: the shape of every tree, if fixed, and whether to quantize weights.
    drafter: Callable[[Draft, Target, Paths | None, bool], Drafter]
    # The forward pass of training. Without one, the kind can only be served.
    predict: Callable[[Draft, Target, TrainingBatch], Predictions] | None = None
    unrolls: bool = False  # `predict` calls `TrainingBatch.unroll`
